// The plots of a search's scores: by trial, by parameter, and against each other.

// A trial that failed or diverged is marked along the worse edge. If it were left out, the values
// that made it fail would look as good as the few trials that survived them.
function scorePlot(step, trials, { x, xaxis, metric, scale, beneath = [] }) {
  const [name, score] = [step.metrics[metric], (trial) => trial.scores[metric]];
  const placed = trials.filter((trial) => fitsScale(score(trial), scale));
  const marks = trials
    .filter((trial) => !fitsScale(score(trial), scale))
    .filter((trial) => trial.status === "error" || score(trial) !== null)
    .map((trial) => ({
      x: x(trial),
      item: { trial },
      ...(trial.status === "error"
        ? { name: "failed", colour: colour("error") }
        : misfit(score(trial))),
    }));
  const traces = [...beneath, ...dots(placed, x, score, (trial) => trial.spreads?.[metric])];
  const layout = { xaxis, yaxis: axis(name, { type: scale }) };
  return withEdge([traces, layout], marks, worseEdge(step, name));
}

const hasResult = (trial) => trial.status === "error" || trial.scores.some((s) => s !== null);

function bestSoFar(step, trials) {
  const line = { color: colour("kept"), width: 1.5, shape: "hv" };
  const best = { name: "best so far", mode: "lines", x: [], y: [], line };
  const better = step.objectives[0][1] === "max" ? Math.max : Math.min;
  for (const { number, status, scores } of trials) {
    const counts =
      status === "finished" && step.objectives.every((_, i) => Number.isFinite(scores[i]));
    if (!counts && !best.y.length) continue;
    best.x.push(number);
    best.y.push(counts ? better(scores[0], best.y.at(-1) ?? scores[0]) : best.y.at(-1));
  }
  return best;
}

function progressCard(step, filtered) {
  if (step.type !== "search" || !step.trials.some((t) => Number.isFinite(t.scores[0]))) return null;
  const scale = scaleChoice();
  const drawn = plot("progress", { points: filtered.length }, () => {
    const trials = inNumberOrder(filtered);
    return scorePlot(step, trials, {
      x: (trial) => trial.number,
      xaxis: axis("trial", { whole: true }),
      metric: 0,
      scale: scale.value,
      beneath: [bestSoFar(step, trials)],
    });
  });
  return card("Progress of the search", scale, drawn);
}

// A number from -0.5 to 0.5 that is spread evenly over the trials, to jitter equal values.
const jitter = (trial, stride = 0.618034) => ((trial.number * stride + 0.5) % 1) - 0.5;

// The choices of the step's `i`th parameter, with any value that an update has since taken away.
function choicesOf(step, i) {
  const tried = step.trials.map((trial) => trial.hps[i]).filter((value) => value !== null);
  return [...new Set([...step.hps[i].choices, ...tried])];
}

function parameterAxis(step, i, text, stride) {
  const { log, whole, choices } = step.hps[i];
  const title = { text, standoff: 8 };
  if (!choices) {
    const xaxis = axis("", { title, type: log ? "log" : "linear", whole });
    return { x: (trial) => trial.hps[i], xaxis };
  }
  const values = choicesOf(step, i);
  const places = new Map(values.map((value, place) => [value, place]));
  const ticks = { tickvals: [...places.values()], ticktext: distinctLabels(values, 20) };
  return {
    x: (trial) => places.get(trial.hps[i]) + 0.4 * jitter(trial, stride),
    xaxis: axis("", { title, ...ticks, range: [-0.5, values.length - 0.5], showgrid: false }),
  };
}

function parametersCard(step, filtered) {
  const ended = filtered.filter(hasResult);
  if (step.type !== "search" || !step.hps.length || !step.trials.some(hasResult)) return null;
  const [metric, scale] = [choose("Metric", step.metrics), scaleChoice()];
  const titles = distinctLabels(
    step.hps.map((hp) => hp.name),
    44,
  );
  // Long labels are slanted, which takes height.
  const isWordy = step.hps.some(({ choices }) => choices?.join(" ").length > 40);
  const plotOf = (i) =>
    plot("parameter", { height: isWordy ? 310 : 250, points: ended.length }, () => {
      const [traces, layout] = scorePlot(
        step,
        ended.filter((trial) => trial.hps[i] !== null),
        { ...parameterAxis(step, i, titles[i]), metric: metric.selectedIndex, scale: scale.value },
      );
      return [traces, { ...layout, showlegend: i === 0 }];
    });
  const plots = step.hps.map(({ name }, i) => within(name, () => plotOf(i)));
  return card(
    "Score against each parameter",
    [metric, scale],
    element("div", { className: "many" }, plots),
    ended.some((trial) => ["pruned", "paused", "running"].includes(trial.status)) &&
      note("A trial that has not finished has the score of its last report."),
  );
}

function twoParametersCard(step, filtered) {
  if (step.type !== "search" || step.hps.length < 2 || !step.trials.some(hasResult)) return null;
  const names = step.hps.map((hp) => hp.name);
  const [across, up] = [choose("Across", names, 0), choose("Up", names, 1)];
  const ended = filtered.filter(hasResult);
  const drawn = plot("two-parameters", { height: 340, points: ended.length }, () => {
    const [i, j] = [across.selectedIndex, up.selectedIndex];
    const { x, xaxis } = parameterAxis(step, i, label(names[i], 60));
    const { x: y, xaxis: yaxis } = parameterAxis(step, j, label(names[j], 44), 0.754878);
    const placed = ended.filter((trial) => trial.hps[i] !== null && trial.hps[j] !== null);
    const traces = bandsByScore(placed).map(([name, color, group]) => ({
      name,
      mode: "markers",
      x: group.map(x),
      y: group.map(y),
      items: group.map((trial) => ({ trial })),
      marker: {
        color,
        size: placed.length > 300 ? 5 : 9,
        symbol: hasFailed(group[0]) ? "x" : "circle",
      },
    }));
    return [traces, { xaxis, yaxis, showlegend: true }];
  });
  return card("Two parameters", [quiet(`coloured by ${step.metrics[0]}`), across, up], drawn);
}

function paretoCard(step, filtered) {
  if (!step.front.length) return null;
  const names = step.objectives.map(([metric, way]) => `${metric} (${way})`);
  const across = choose("Across", names, 0);
  const up = choose("Up", names, 1);
  const drawn = plot("pareto", { points: filtered.length }, () => {
    const [x, y] = [across, up].map((select) => (trial) => trial.scores[select.selectedIndex]);
    const numbers = new Set(step.front);
    const front = filtered.filter((trial) => numbers.has(trial.number)).sort((a, b) => x(a) - x(b));
    const shape = step.objectives[across.selectedIndex][1] === "min" ? "hv" : "vh";
    const outline = {
      name: "Pareto front",
      // With more than two objectives, the front's projection onto two axes is not a line.
      mode: names.length === 2 ? "lines+markers" : "markers",
      x: front.map(x),
      y: front.map(y),
      line: { color: colour("kept"), width: 1.5, shape },
      marker: { symbol: "circle-open", size: 14, color: colour("kept") },
    };
    const [xaxis, yaxis] = [across, up].map((select) => axis(names[select.selectedIndex]));
    return [[...dots(filtered, x, y), outline], { xaxis, yaxis }];
  });
  const lacking = filtered.filter(
    (trial) => hasResult(trial) && !names.every((_, i) => Number.isFinite(trial.scores[i])),
  ).length;
  const absent = `Not drawn where a score is missing or not finite: ${count(lacking, "trial")}.`;
  return card(
    "Pareto front",
    [quiet(count(step.front.length, "trial")), across, up],
    drawn,
    lacking > 0 && note(absent),
  );
}
