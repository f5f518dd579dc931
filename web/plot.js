// A small line plot as SVG.
import { element, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 104, 32, 6, 88];
const DASH = 8;

/** Each curve has a `colour` and `points` of [x, y], with x from 0 to 1 and y from `low` to `high`. */
export function linePlot({ curves, low, high, ends, caption }) {
  const px = (x) => LEFT + x * (WIDTH - LEFT - 2);
  const py = (y) => BOTTOM - ((y - low) / (high - low)) * (BOTTOM - TOP);
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  const rules = [low, low < 0 ? 0 : high / 2, high].flatMap((y) => [
    svg("line", { x1: LEFT, x2: px(1), y1: py(y), y2: py(y) }),
    text(LEFT - 4, py(y) + 3, "end", String(Number(y.toPrecision(2)))),
  ]);
  const lines = curves.map(({ points, colour }) => {
    const pixels = points.map(([x, y]) => `${px(x)},${py(y)}`);
    return svg("polyline", { points: pixels.join(" "), stroke: colour });
  });
  // Dashes start at different places, so that curves with the same values all show.
  const dashes = lines.slice(0, -1).map((line, k) => {
    const copy = line.cloneNode();
    copy.setAttribute("stroke-dasharray", `${DASH} ${DASH * (lines.length - 1)}`);
    copy.setAttribute("stroke-dashoffset", -DASH * k);
    return copy;
  });
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
    ...rules,
    svg("g", { class: "sba-curves" }, ...lines),
    ...dashes,
    text(LEFT, HEIGHT - 3, "start", ends[0]),
    text(px(1), HEIGHT - 3, "end", ends[1]),
  );
  const keys = curves.map(({ key, colour }) => key && element("span", { style: `color: ${colour}` }, key));
  return element("figure", {}, drawing, element("figcaption", {}, caption, ...keys));
}
