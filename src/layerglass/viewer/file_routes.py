"""The list of files, the answer to the safety check, and files that the user opens in the page."""

from __future__ import annotations

import contextlib
import shutil

import flask

from layerglass.base.errors import LayerglassError
from layerglass.viewer.catalog import Catalog
from layerglass.viewer.replies import body_of, current_workspace, plain_reply

blueprint = flask.Blueprint("files", __name__)


def _catalog() -> Catalog:
    return flask.current_app.extensions["catalog"]


@blueprint.get("/list")
def files() -> flask.Response:
    return plain_reply(_catalog().described())


@blueprint.post("/trust")
def trust() -> flask.Response:
    _catalog().trusted = body_of(trusted=bool)["trusted"]
    return files()


@blueprint.post("/upload")
def upload() -> flask.Response:
    """The files of one batch lie side by side, as a model and its weights must."""
    target = current_workspace().upload_path(
        *(flask.request.args.get(name, "") for name in ("batch", "name", "folder"))
    )
    try:
        with target.open("xb") as file:
            shutil.copyfileobj(flask.request.stream, file, 2**20)
    except OSError as error:
        if not isinstance(error, FileExistsError):  # Half a file would be listed.
            with contextlib.suppress(OSError):
                target.unlink()
        raise LayerglassError(f"{target.name}: cannot keep a copy ({error.strerror}); give its path instead") from error
    return plain_reply({})


@blueprint.get("/download")
def download() -> flask.Response:
    """An uploaded file is a copy, so this is the way back for its edits."""
    path = _catalog().path_of(flask.request.args.get("file", ""))
    if not current_workspace().is_upload(path):
        flask.abort(403, "only a file that was opened in the page can be downloaded")
    return flask.send_file(path, "application/octet-stream", as_attachment=True, max_age=0)
