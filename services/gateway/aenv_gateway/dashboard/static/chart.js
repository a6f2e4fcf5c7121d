// A chart of values over time.

import { useEffect, useRef } from "preact/hooks";
import { clock, number } from "./format.js";
import { useWindowEvent } from "./hooks.js";
import { html } from "./parts.js";
import uPlot from "./vendor/uplot.js";

const HEIGHT = 150;
const TIME_STEPS = [1, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 3 * 3600, 86400];
// Each can be told from the others on a light and on a dark ground.
export const [BLUE, AMBER, GREEN, VIOLET, RED, GREY, PINK] =
  ["#3b82f6", "#d97706", "#10a37f", "#8b5cf6", "#ef4444", "#8892a0", "#db5fa8"];

/** Each of `series` has a `label`, a `colour`, and `values` for the `times`, which are in seconds. */
export function Chart({ title, times, series, format = (value) => number(value, 1), least = 1, whole, control }) {
  const place = useRef();
  const plot = useRef();
  const data = [times, ...series.map((it) => it.values)];
  useWindowEvent("themechange");
  const shape = JSON.stringify([document.documentElement.dataset.theme, least, series.map((it) => it.label)]);

  useEffect(() => {
    const style = getComputedStyle(place.current);
    const axis = { stroke: style.color, grid: { stroke: style.borderTopColor, width: 1 }, ticks: { show: false }, font: `11px ${style.fontFamily}` };
    // With the pointer elsewhere, the legend has the newest values.
    const shown = (chart, value, line, index) => (index === null ? chart.data[line].findLast((it) => it !== null) : value);
    const line = ({ label, colour }) => ({
      label,
      stroke: colour,
      fill: `${colour}1a`,
      width: 1.5,
      spanGaps: true,
      points: { show: (chart, index) => chart.data[index].filter((it) => it !== null).length < 20, size: 5, fill: colour },
      value: (...place) => (Number.isFinite(shown(...place)) ? format(shown(...place)) : "–"),
    });
    const steps = whole ? { incrs: [0, 1, 2, 3, 4, 5].flatMap((power) => [1, 2, 5].map((it) => it * 10 ** power)) } : {};
    const options = {
      width: place.current.clientWidth,
      height: HEIGHT,
      cursor: { y: false, drag: { x: false } },
      scales: { y: { range: (_, low, high) => [0, Math.max(least, 1.1 * (high ?? 0))] } },
      axes: [
        { ...axis, size: 26, space: 62, incrs: TIME_STEPS, values: (_, ticks) => ticks.map((it) => clock(1000 * it)) },
        { ...axis, ...steps, size: 62, space: 28, values: (_, ticks) => ticks.map((it) => format(it)) },
      ],
      series: [{ label: "at", value: (...place) => clock(1000 * shown(...place)) }, ...series.map(line)],
    };
    const chart = (plot.current = new uPlot(options, data, place.current));
    const resizing = new ResizeObserver(([it]) => chart.setSize({ width: it.contentRect.width, height: HEIGHT }));
    resizing.observe(place.current);
    return () => {
      resizing.disconnect();
      chart.destroy();
    };
  }, [shape]);
  useEffect(() => plot.current.setData(data));

  return html`
    <section class="card chart" aria-label=${title}>
      <div class="card-head"><h2>${title}</h2>${control}</div>
      <div class="plot" ref=${place} />
    </section>`;
}
