import "./shell/theme.css";
import "./shell/controls.css";
import "./shell/shell.css";
import { render } from "preact";
import { loadFonts } from "./graph/canvas/pens";
import { Shell } from "./shell/Shell";

render(<Shell />, document.body);
loadFonts();
