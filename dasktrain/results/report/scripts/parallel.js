// Parallel coordinates: a line for each trial, through its scores and its parameters.

const PARALLEL_LINES = 400;
const BELOW = -0.14; // where the line of a trial without a value passes an axis
const HEIGHTS = [BELOW - 0.06, 1.05];
const LEAST_BRUSH_PIXELS = 6;

// An axis of the parallel coordinates has `height`, which puts a trial between 0 and 1, `ticks` as
// [height, text], and `clauses`, which are those of a filter for the heights that were brushed.
function rangeAxis(trials, valueOf, { log, whole, reversed }) {
  const scale = log ? Math.log10 : Number;
  const fits = (value) => fitsScale(value, log ? "log" : "linear");
  const values = trials.map(valueOf).filter(fits);
  const [low, high] = [scale(least(values)), scale(most(values))];
  const share = (value) => (high > low ? (scale(value) - low) / (high - low) : 0.5);
  const heightOf = (value) => (reversed ? 1 - share(value) : share(value));
  const ticksIn = log ? logTicks : linearTicks;
  const round = values.length ? ticksIn(least(values), most(values), whole) : [];
  return {
    height: (trial) => (fits(valueOf(trial)) ? heightOf(valueOf(trial)) : BELOW),
    ticks: round.map((value) => [heightOf(value), high > low ? tickText(value) : figure(value)]),
    clauses(name, heights) {
      const shares = heights.map((height) => (reversed ? 1 - height : height));
      const ends = shares.map((share) => low + share * (high - low)).sort((a, b) => a - b);
      // Enough digits to tell a hundredth of the axis apart.
      const digits = log
        ? 3
        : 3 + Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
      const [from, to] = ends.map((end) =>
        Number((log ? 10 ** end : end).toPrecision(Math.min(Math.max(3, Math.round(digits)), 15))),
      );
      if (!(high > low)) return [];
      return [
        `${name} >= ${whole ? Math.ceil(from) : from}`,
        `${name} <= ${whole ? Math.floor(to) : to}`,
      ];
    },
  };
}

function choiceAxis(step, i) {
  const values = choicesOf(step, i);
  const heights = new Map(values.map((value, place) => [value, (place + 0.5) / values.length]));
  const labels = distinctLabels(values, 14);
  const stride = Math.ceil(values.length / 14);
  const ticks = values.map((value, place) => [heights.get(value), labels[place]]);
  const heightOf = (trial) => heights.get(trial.hps[i]) + jitter(trial) / 12 / values.length;
  return {
    height: (trial) => (trial.hps[i] === null ? BELOW : heightOf(trial)),
    ticks: ticks.filter((_, place) => place % stride === 0),
    clauses(name, [low, high]) {
      const inside = values.filter(
        (value) => low <= heights.get(value) && heights.get(value) <= high,
      );
      return inside.length ? [`${name} in ${inside.map(asWord).join(", ")}`] : [];
    },
  };
}

function parallelAxes(step, trials) {
  const parameters = step.hps.map((hp, i) =>
    hp.choices ? choiceAxis(step, i) : rangeAxis(trials, (trial) => trial.hps[i], hp),
  );
  const objectives = step.objectives.map(([, way], i) => {
    // One trial that nearly diverged would otherwise press all the others into a single line.
    const scores = trials.map((trial) => trial.scores[i]).filter(Number.isFinite);
    const log = way === "min" && least(scores) > 0 && most(scores) > 30 * least(scores);
    return rangeAxis(trials, (trial) => trial.scores[i], { log, reversed: way === "min" });
  });
  return [...objectives, ...parameters];
}

// The best half of the lines that there is room for, and an even sample of the rest.
function parallelSample(trials) {
  if (trials.length <= PARALLEL_LINES) return trials;
  const half = PARALLEL_LINES / 2;
  const sampled = (_, i) => trials[half + Math.floor(((i + 0.5) * (trials.length - half)) / half)];
  return [...trials.slice(0, half), ...Array.from({ length: half }, sampled)];
}

// Properties that let a drag along an axis of a plot call `brush` with the axis and two heights.
function brushing(axisCount, brush) {
  function onpointerdown(down) {
    const area = this.querySelector(".nsewdrag")?.getBoundingClientRect();
    this.hasBrushed = false;
    if (!area || down.button || down.clientY < area.top || down.clientY > area.bottom) return;
    const place = Math.min(
      Math.floor((axisCount * (down.clientX - area.left)) / area.width),
      axisCount - 1,
    );
    const heightAt = (y) => HEIGHTS[1] - ((y - area.top) / area.height) * (HEIGHTS[1] - HEIGHTS[0]);
    const left = area.left + ((place + 0.5) * area.width) / axisCount;
    const [mark, over] = [element("div", { className: "brush" }), new AbortController()];
    const follow = (name, listener) =>
      addEventListener(name, listener, { signal: over.signal, capture: true });
    follow("pointermove", ({ clientY }) => {
      this.hasBrushed ||= Math.abs(clientY - down.clientY) >= LEAST_BRUSH_PIXELS;
      mark.style = `left: ${left}px; top: ${Math.min(clientY, down.clientY)}px; height: ${Math.abs(clientY - down.clientY)}px`;
      if (this.hasBrushed) document.body.append(mark);
    });
    follow("pointerup", ({ clientY }) => {
      if (this.hasBrushed)
        brush(
          place,
          [clientY, down.clientY].map(heightAt).sort((a, b) => a - b),
        );
    });
    for (const end of ["pointerup", "pointercancel"])
      follow(end, () => (over.abort(), mark.remove()));
  }
  return { onpointerdown };
}

// Plotly's own parallel coordinates need WebGL, so these are lines of a scatter plot. The axes
// span all trials, and those that the filter leaves out stay faintly in view.
function parallelCard(step, filter) {
  const all = step.trials.filter(hasResult);
  if (step.type !== "search" || step.hps.length < 2 || all.length < 2) return null;
  const ended = filter.trials.filter(hasResult);
  const trials = parallelSample(ended);
  const names = [...step.objectives.map(([metric]) => metric), ...step.hps.map((hp) => hp.name)];
  function brush(place, heights) {
    const clauses = parallelAxes(step, all)[place].clauses(shortName(step, names[place]), heights);
    filter.replace(names[place], clauses);
  }
  const options = { height: 360, points: all.length, ...brushing(names.length, brush) };
  const drawn = plot("parallel", options, () => {
    const [axes, matching] = [parallelAxes(step, all), new Set(ended)];
    const linesOf = (group) => ({
      mode: "lines",
      x: group.flatMap(() => [...axes.keys(), null]),
      y: group.flatMap((trial) => [...axes.map((each) => each.height(trial)), null]),
    });
    const leftOut = {
      ...linesOf(parallelSample(all.filter((trial) => !matching.has(trial)))),
      name: "filtered out",
      line: { color: colour("line"), width: 1 },
    };
    const traces = bandsByScore(trials).map(([name, color, group]) => ({
      ...linesOf(group),
      name,
      items: group.flatMap((trial) => Array(axes.length + 1).fill({ trial })),
      line: {
        color,
        dash: hasFailed(group[0]) ? "dot" : "solid",
        width: trials.length > 100 ? 1 : 1.6,
      },
      opacity: trials.length > 100 ? 0.6 : 0.9,
    }));
    const shapes = axes.flatMap((each, x) => {
      const heights = ended.map(each.height);
      if (!filter.mentions(names[x]) || !heights.length) return [];
      const box = {
        x0: -7,
        x1: 7,
        xsizemode: "pixel",
        xanchor: x,
        y0: least(heights) - 0.015,
        y1: most(heights) + 0.015,
      };
      return [{ ...box, fillcolor: colour("accent"), opacity: 0.25, line: { width: 0 } }];
    });
    const annotations = axes.flatMap((each, x) => {
      const none = trials.some((trial) => each.height(trial) === BELOW) ? [[BELOW, "none"]] : [];
      const style = { xanchor: "left", bgcolor: colour("card"), font: { size: 11 }, borderpad: 0 };
      const common = { x, xshift: 2, showarrow: false, ...style };
      return [...each.ticks, ...none].map(([y, text]) => ({ y, text, ...common }));
    });
    const xaxis = axis("", {
      tickvals: [...axes.keys()],
      ticktext: distinctLabels(names, 20),
      tickangle: 0,
      range: [-0.5, axes.length - 0.5],
      gridcolor: colour("quiet"),
    });
    const yaxis = { visible: false, range: [...HEIGHTS] };
    const margin = { l: 0, r: 0, t: 36, b: 28 };
    const layout = { xaxis, yaxis, annotations, shapes, margin, dragmode: false, showlegend: true };
    return [[leftOut, ...traces], layout];
  });
  const which = `The best ${PARALLEL_LINES / 2} of ${count(ended.length, "trial")}`;
  return card(
    "Parallel coordinates",
    quiet(`coloured by ${names[0]}, with better scores higher up; drag along an axis to filter`),
    atLeastWide(125 * names.length, drawn),
    trials.length < ended.length && note(`${which}, and an even sample of the rest.`),
  );
}
