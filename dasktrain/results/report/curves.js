// Learning curves. A trial's `curves` have, for each metric, null or [places, values, reported].

const isThinned = (curve) => curve && curve[0].length < curve[2];

// The runs of a curve's points that fit the scale, and the points that interrupt them.
function stretchesOf([places, values], scale) {
  const [stretches, misfits] = [[[]], []];
  values.forEach((value, i) => {
    if (fitsScale(value, scale)) return stretches.at(-1).push([places[i], value]);
    misfits.push([places[i], value]);
    stretches.push([]);
  });
  return { stretches: stretches.filter((stretch) => stretch.length), misfits };
}

// The traces of trials that are drawn alike, and the marks for the gaps in their curves.
function curveTraces({ name, trials, line, opacity }, metric, scale) {
  const [lines, singles] = ["lines", "markers"].map((mode) => {
    return { name, legendgroup: name, mode, x: [], y: [], items: [], line, opacity };
  });
  const marks = [];
  for (const trial of trials.filter((each) => each.curves[metric])) {
    const explain = ({ x, y }) => trialSummary(trial, [[`at ${trial.step.axis} ${x}`, y]]);
    const item = { trial, explain };
    const { stretches, misfits } = stretchesOf(trial.curves[metric], scale);
    for (const stretch of stretches) {
      const trace = stretch.length > 1 ? lines : singles;
      for (const [x, y] of stretch.length > 1 ? [...stretch, [null, null]] : stretch) {
        trace.x.push(x);
        trace.y.push(y);
        trace.items.push(item);
      }
    }
    for (const [x, y] of misfits) {
      marks.push({ x, ...misfit(y), item: { trial, explain: () => explain({ x, y }) } });
    }
  }
  Object.assign(singles, { marker: { color: line.color, size: 5 }, showlegend: !lines.x.length });
  return { traces: [lines, singles], marks };
}

// The first kept trials have a colour each, and the others that of their status.
function curveGroups(trials) {
  const kept = trials.filter((trial) => trial.rank || trials.length === 1);
  const named = kept.slice(0, DISTINCT_COLOURS.length);
  const others = layers(trials.filter((trial) => !named.includes(trial))).map(([name, group]) => ({
    name: statusWord(name),
    trials: group,
    line: { color: colour(name), width: 1.2 },
    opacity: trials.length > 300 ? 0.3 : 0.6,
  }));
  const ownColours = named.map((trial, i) => ({
    name: `#${trial.number}`,
    trials: [trial],
    line: { color: DISTINCT_COLOURS[i], width: 2.2 },
    opacity: 1,
  }));
  return [...others, ...ownColours.reverse()];
}

function curveNotes(step, trials, shown) {
  const reporting = trials.filter((trial) => trial.curves || trial.epoch).length;
  const which = shown.length
    ? `The best ${shown.length} of ${reporting} trials`
    : "This trial's curves are left out";
  return [
    shown.length < reporting &&
      `${which}, as the report holds only a step's best curves. TensorBoard has them all.`,
    shown.some((trial) => trial.curves.some(isThinned)) &&
      "Long curves are thinned to the lowest and highest value of each stretch.",
    step.parts && shown.length > 0 && `A curve is the mean over ${step.parts}.`,
  ].filter(Boolean);
}

function curvesCard(step, trials) {
  const shown = trials.filter((trial) => trial.curves);
  const notes = curveNotes(step, trials, shown).map(note);
  if (!shown.length) return notes.length ? card("Learning curves", null, notes) : null;
  if (!shown.some((trial) => trial.curves.some((curve) => curve?.[2] > 1))) return null;
  const first = Math.max(0, step.curveMetrics.indexOf(step.metrics[0]));
  const metric = choose("Metric", step.curveMetrics, () => drawn.redraw(), first);
  const scale = scaleChoice(() => drawn.redraw());
  const drawn = plot("curves", { points: shown.length }, () => {
    const name = step.curveMetrics[metric.selectedIndex];
    const made = curveGroups(shown).map((g) => curveTraces(g, metric.selectedIndex, scale.value));
    const xaxis = axis(step.axis, { whole: true });
    const layout = { xaxis, yaxis: axis(name, { type: scale.value }) };
    const marks = made.flatMap((each) => each.marks);
    return withEdge([made.flatMap((each) => each.traces), layout], marks, worseEdge(step, name));
  });
  return card("Learning curves", [metric, scale], drawn, notes);
}
