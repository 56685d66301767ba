// Learning curves. A trial's `curves` map each metric to [places, values, reported].

const POINTS_DRAWN = 150_000;

const isThinned = (curve) => curve[0].length < curve[2];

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

// An exponential moving average, corrected for its start as in TensorBoard. It skips a NaN.
function smoothed([places, values], weight) {
  let [total, share] = [0, 0];
  const means = values.map((value) => {
    if (!Number.isFinite(value)) return value;
    [total, share] = [weight * total + value, weight * share + 1];
    return total / share;
  });
  return [places, means];
}

// The traces of trials that are drawn alike, and the marks for the gaps in their curves.
function curveTraces({ name, trials, line, opacity, showlegend }, metric, scale, smoothing) {
  const [lines, singles] = ["lines", "markers"].map((mode) => {
    return { name, legendgroup: name, mode, x: [], y: [], items: [], line, opacity, showlegend };
  });
  const marks = [];
  for (const trial of trials.filter((each) => each.curves.has(metric))) {
    const where = `${smoothing ? "smoothed, " : ""}at ${trial.step.axis}`;
    const explain = ({ x, y }) => trialSummary(trial, [[`${where} ${x}`, y]]);
    const item = { trial, explain };
    const { stretches, misfits } = stretchesOf(
      smoothed(trial.curves.get(metric), smoothing),
      scale,
    );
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
  Object.assign(singles, {
    marker: { color: line.color, size: 5 },
    showlegend: showlegend ?? !lines.x.length,
  });
  return { traces: [lines, singles], marks };
}

// The `named` trials have a colour each, and the others that of their status.
function curveGroups(trials, named) {
  const others = layers(trials.filter((trial) => !named.includes(trial))).map(([name, group]) => ({
    name: statusWord(name),
    trials: group,
    line: { color: colour(name), width: 1.2 },
    opacity: trials.length > 300 ? 0.3 : 0.6,
  }));
  const ownColours = named.map((trial, i) => ({
    name: `#${trial.number}`,
    trials: [trial],
    line: { color: DISTINCT_COLOURS[i % DISTINCT_COLOURS.length], width: 2.2 },
    opacity: 1,
  }));
  return [...others, ...ownColours.reverse()];
}

function curveNotes(step, trials, shown) {
  const reporting = trials.filter((trial) => trial.curves || trial.epoch).length;
  const which = shown.length
    ? `The best ${shown.length} of ${reporting} trials`
    : "This trial's curves are left out";
  const rest = run.live ? "Tick any other to see it." : "dasktrain serve shows any other.";
  return [
    shown.length < reporting && `${which}, as the report holds only a step's best curves. ${rest}`,
    shown.some((trial) => [...trial.curves.values()].some(isThinned)) &&
      "Long curves are thinned to the lowest and highest value of each stretch.",
    shown.some((trial) => scoreMarkAt(trial)) &&
      `◆ marks a score from before a trial's last ${step.axis}.`,
    step.parts && shown.length > 0 && `A curve is the mean over ${step.parts}.`,
  ].filter(Boolean);
}

// Where to mark a trial's score, if its curve does not end in it. Parts have each their own place.
function scoreMarkAt(trial) {
  const scored = trial.status === "finished" ? (trial.parts.length ? trial.parts : [trial]) : [];
  if (!scored.every((each) => each.scoredAt) || scored.every((e) => e.scoredAt === e.epoch))
    return null;
  return sum(scored.map((each) => each.scoredAt)) / scored.length;
}

function scoreMarks({ name, trials: [trial], line }, metric, scale) {
  const [x, y] = [scoreMarkAt(trial), trial.scoreOf.get(metric)];
  const explain = () => trialSummary(trial, [["scored at", scoredText(trial)]]);
  const marker = {
    symbol: "diamond",
    size: 10,
    color: line.color,
    line: { color: colour("card"), width: 1 },
  };
  const trace = {
    mode: "markers",
    legendgroup: name,
    showlegend: false,
    marker,
    cliponaxis: false,
  };
  return x && fitsScale(y, scale)
    ? [{ ...trace, name: "score", x: [x], y: [y], items: [{ trial, explain }] }]
    : [];
}

function smoothingSlider() {
  const key = keyHere("smoothing");
  const oninput = ({ target }) => view.set(key, target.value);
  const range = { type: "range", min: 0, max: 0.99, step: 0.01, value: view.get(key, "0") };
  const slider = element("input", { ...range, oninput });
  return [Number(range.value), element("label", { className: "quiet" }, "Smoothing", slider)];
}

// As many of the first trials with curves as a plot can draw.
function drawable(trials) {
  let points = 0;
  return trials.filter(({ curves }) => {
    if (!curves || points >= POINTS_DRAWN) return false;
    for (const [places] of curves.values()) points += places.length;
    return true;
  });
}

// The ticked trials take the place of all others, whatever the filter says.
function curvesCard(step, filtered, ticked = []) {
  const trials = ticked.length ? ticked : filtered;
  const shown = drawable(trials);
  const notes = curveNotes(step, trials, shown).map(note);
  const untick =
    ticked.length > 0 && linkButton(`Untick ${ticked.length}`, () => view.set(ticksKey(step), []));
  if (!shown.length) return notes.length || untick ? card("Learning curves", untick, notes) : null;
  const isLong = (trial) => [...trial.curves.values()].some((curve) => curve[2] > 1);
  if (!untick && !shown.some(isLong)) return null;
  const first = Math.max(0, step.curveMetrics.indexOf(step.metrics[0]));
  const [metric, scale] = [choose("Metric", step.curveMetrics, first), scaleChoice()];
  const [smoothing, slider] = smoothingSlider();
  const isEachNamed = untick || shown.length === 1;
  const named = isEachNamed ? shown : shown.filter((trial) => trial.rank).slice(0, KEPT_IN_COLOUR);
  const drawn = plot("curves", { points: shown.length }, () => {
    const name = step.curveMetrics[metric.selectedIndex];
    const groups = curveGroups(shown, named);
    const own = groups.slice(groups.length - named.length);
    const raw = smoothing
      ? own.map((group) => ({ ...group, opacity: 0.2, showlegend: false }))
      : [];
    const made = groups.map((group) => curveTraces(group, name, scale.value, smoothing));
    const traces = [
      ...raw.flatMap((group) => curveTraces(group, name, scale.value, 0).traces),
      ...made.flatMap((each) => each.traces),
      ...own.flatMap((group) => scoreMarks(group, name, scale.value)),
    ];
    const xaxis = axis(step.axis, { whole: true });
    const layout = {
      xaxis,
      yaxis: axis(name, { type: scale.value }),
      showlegend: filtered.length > 1 || !!untick,
    };
    return withEdge(
      [traces, layout],
      made.flatMap((each) => each.marks),
      worseEdge(step, name),
    );
  });
  return card("Learning curves", [untick, slider, metric, scale], drawn, notes);
}
