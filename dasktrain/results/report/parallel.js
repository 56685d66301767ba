// Parallel coordinates: a line for each trial, through its scores and its parameters.

const PARALLEL_LINES = 400;
const BELOW = -0.14; // where the line of a trial without a value passes an axis

// An axis of the parallel coordinates has `height`, which puts a trial between 0 and 1, and `ticks`
// as [height, text].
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

// Plotly's own parallel coordinates need WebGL, so these are lines of a scatter plot.
function parallelCard(step) {
  const ended = step.trials.filter(hasResult);
  if (step.type !== "search" || step.hps.length < 2 || ended.length < 2) return null;
  const trials = parallelSample(ended);
  const names = [...step.objectives.map(([metric]) => metric), ...step.hps.map((hp) => hp.name)];
  const drawn = plot("parallel", { height: 340, points: ended.length }, () => {
    const axes = parallelAxes(step, trials);
    const traces = layers(trials).map(([name, group]) => ({
      name: statusWord(name),
      mode: "lines",
      x: group.flatMap(() => [...axes.keys(), null]),
      y: group.flatMap((trial) => [...axes.map((each) => each.height(trial)), null]),
      items: group.flatMap((trial) => Array(axes.length + 1).fill({ trial })),
      line: { color: colour(name), width: name === "kept" && group.length < 10 ? 2.2 : 1 },
      opacity: name === "kept" ? 1 : trials.length > 100 ? 0.35 : 0.6,
    }));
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
    const yaxis = { visible: false, range: [BELOW - 0.06, 1.05] };
    return [traces, { xaxis, yaxis, annotations, margin: { l: 0, r: 0, t: 36, b: 28 } }];
  });
  const which = `The best ${PARALLEL_LINES / 2} of ${count(ended.length, "trial")}`;
  return card(
    "Parallel coordinates",
    quiet("a line for each trial; better scores are higher up"),
    atLeastWide(125 * names.length, drawn),
    trials.length < ended.length && note(`${which}, and an even sample of the rest.`),
  );
}
