// A small line plot as SVG.
import { svg } from "./dom.js";

// sba_core/report/drawing.py has the same list, so a basis keeps its colour from the node to the picture.
export const COLOURS = [
  "#4e9cf5", "#f58a3c", "#3fbf7f", "#e5579b", "#a07cf0", "#d4b021", "#2ec4cc", "#ef5a5a",
  "#8fb339", "#b5835a", "#7d8bd9", "#e09ec7", "#5aa89a", "#c9702f", "#9aa0a6", "#c15fd6",
];
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 104, 32, 6, 88];

/** Each curve is a list of [x, y], with x from 0 to 1 and y from 0 to `top`. */
export function linePlot(curves, top, [firstLabel, lastLabel], [from, to] = [0, 1]) {
  const px = (x) => LEFT + x * (WIDTH - LEFT - 2);
  const py = (y) => BOTTOM - (y / top) * (BOTTOM - TOP);
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const shade = (a, b) =>
    svg("rect", { class: "sba-off", x: px(a), y: TOP, width: px(b) - px(a), height: BOTTOM - TOP });
  const rules = [0, top / 2, top].flatMap((y) => [
    svg("line", { x1: LEFT, x2: px(1), y1: py(y), y2: py(y) }),
    text(LEFT - 4, py(y) + 3, "end", String(Number(y.toPrecision(2)))),
  ]);
  // Dashes start at different places, so that curves with the same values all show.
  const lines = curves.map((curve, k) => {
    const points = curve.map(([x, y]) => `${px(x)},${py(y)}`).join(" ");
    return svg("polyline", { points, stroke: COLOURS[k] });
  });
  const dashes = lines.slice(0, -1).map((line, k) => {
    const copy = line.cloneNode();
    copy.setAttribute("stroke-dasharray", `8 ${8 * (lines.length - 1)}`);
    copy.setAttribute("stroke-dashoffset", -8 * k);
    return copy;
  });
  return svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
    ...rules,
    svg("g", { class: "sba-curves" }, ...lines),
    ...dashes,
    shade(0, from),
    shade(to, 1),
    text(LEFT, HEIGHT - 3, "start", firstLabel),
    text(px(1), HEIGHT - 3, "end", lastLabel),
  );
}
