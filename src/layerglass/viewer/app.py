"""The viewer's Flask app. All URLs are relative, so the app also mounts in TensorBoard and behind a proxy."""

from __future__ import annotations

import flask
from werkzeug.exceptions import HTTPException

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import LARGEST_TABLE, lack_of_memory
from layerglass.viewer import file_routes, preferences
from layerglass.viewer.access import Access
from layerglass.viewer.catalog import Catalog
from layerglass.viewer.dashboard import routes as runs
from layerglass.viewer.graphs import routes as graph_routes
from layerglass.viewer.graphs.document import Outdated
from layerglass.viewer.graphs.library import Library
from layerglass.viewer.middleware import AccessMiddleware
from layerglass.viewer.replies import body_of, reply
from layerglass.viewer.workspace import Outside, Workspace


def create_app(workspace: Workspace, access: Access) -> flask.Flask:
    """The whole viewer, for another server to mount."""
    app = create_api(Library(Catalog(workspace)))
    app.wsgi_app = AccessMiddleware(access, "app", app.wsgi_app)  # type: ignore[method-assign]
    return app


def create_api(library: Library) -> flask.Flask:
    """It checks no access, so it belongs behind an `AccessMiddleware`."""
    app, workspace = blank_api(), library.catalog.workspace
    app.extensions.update(workspace=workspace, catalog=library.catalog, library=library)
    app.register_blueprint(file_routes.blueprint, url_prefix="/api/files")
    app.register_blueprint(graph_routes.blueprint, url_prefix="/api/graphs")
    app.register_blueprint(runs.blueprint, url_prefix="/api/runs")

    @app.post("/api/preferences")
    def remember() -> flask.Response:
        preferences.write(**body_of(key=str, value=object), was=flask.request.get_json().get("was"))
        return reply({})

    @app.get("/api/session")
    def session() -> flask.Response:
        return reply({"runs": runs.holds_runs(workspace)})

    return app


def blank_api() -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.before_request(_refuse_large_bodies)
    app.register_error_handler(Exception, _failure)
    return app


def _refuse_large_bodies() -> None:
    """Only an upload goes to the disk piece by piece. Every other body is read into memory."""
    request = flask.request
    if (request.content_length or 0) > LARGEST_TABLE and not request.path.endswith("/files/upload"):
        flask.abort(413, f"the request is larger than {LARGEST_TABLE >> 20} MiB")


def _as_user_knows(message: str) -> str:
    workspace = flask.current_app.extensions.get("workspace")
    return workspace.without_upload_folders(message) if workspace else message


def _failure(error: Exception) -> flask.Response:
    if isinstance(error, HTTPException):
        return reply({"error": error.description}, error.code or 500)
    if words := lack_of_memory(error):
        return reply({"error": f"there is not enough memory for that ({words}); close other files and programs"}, 503)
    if isinstance(error, LayerglassError):
        status = 403 if isinstance(error, Outside) else 409 if isinstance(error, Outdated) else 400
        return reply({"error": _as_user_knows(str(error))}, status)
    if isinstance(error, OSError) and error.filename:  # It was deleted, moved or locked while it was open.
        return reply({"error": _as_user_knows(f"{error.filename}: {error.strerror}; choose another file")}, 400)
    flask.current_app.logger.exception("a request failed")
    return reply({"error": f"layerglass failed ({type(error).__name__}: {one_line(error)}); please report it"}, 500)
