// Which trial came from which, over all steps.

const LINEAGE_ROWS = 40;

// Each trial's row. A trial with several sources, as an ensemble has, stands with its first.
function lineageRows(shown) {
  const heights = new Map();
  const anchor = (trial) => usedSources(trial)[0];
  let rows = 0;
  function place(trial) {
    const below = trial.children.filter((c) => shown.has(c) && anchor(c) === trial).map(place);
    heights.set(trial, below.length ? sum(below) / below.length : rows++);
    return heights.get(trial);
  }
  run.trials.filter((trial) => shown.has(trial) && !anchor(trial)).forEach(place);
  return { heights, rows };
}

// The sources that went into a trial, which leaves out an ensemble's candidates with no share.
function usedSources(trial) {
  const unused = new Set(trial.candidates.filter((c) => c.share === 0).map((c) => c.trial));
  return trial.sources.filter((source) => !unused.has(source)).slice(0, LINEAGE_ROWS);
}

function lineageCard() {
  const leaves = run.steps
    .toReversed()
    .flatMap((s) => s.trials.filter((t) => t.sources.length && !t.children.length));
  if (!leaves.length) return null;
  const shown = new Set(leaves.slice(0, LINEAGE_ROWS));
  for (const trial of shown) usedSources(trial).forEach((source) => shown.add(source));
  const { heights, rows } = lineageRows(shown);
  const steps = run.steps.filter((step) => step.trials.some((trial) => shown.has(trial)));
  const [x, y] = [(trial) => steps.indexOf(trial.step), (trial) => heights.get(trial)];

  const drawn = plot("lineage", { height: 70 + 34 * rows, points: shown.size }, () => {
    const pairs = [...shown].flatMap((trial) => usedSources(trial).map((from) => [from, trial]));
    // A link bends only in its last segment, so it passes no trial of a step in between.
    const links = {
      mode: "lines",
      x: pairs.flatMap(([from, to]) => [x(from), x(to) - 0.75, x(to) - 0.35, x(to), null]),
      y: pairs.flatMap(([from, to]) => [y(from), y(from), y(to), y(to), null]),
      line: { color: colour("pruned"), width: 1 },
    };
    const caption = ({ trial }) => {
      const score = trial.step.objectives.length ? figure(trial.scores[0]) : "";
      return label(`#${trial.number}  ${score}  ${trial.unit ?? ""}`.trim());
    };
    const nodes = dots([...shown], x, y).map((trace) => ({
      ...trace,
      mode: "markers+text",
      text: trace.items.map(caption),
      textposition: "top center",
      textfont: { color: colour("text") },
    }));
    const names = distinctLabels(
      steps.map((step) => step.name),
      24,
    );
    const heading = ({ objectives: [first] }, i) =>
      `<b>${names[i]}</b>${first ? `<br>${label(first[0], 24)}` : ""}`;
    const ticks = { tickvals: steps.map((_, i) => i), ticktext: steps.map(heading), side: "top" };
    const range = [-0.45, steps.length - 0.55];
    const xaxis = axis("", { ...ticks, tickangle: 0, range, showgrid: false });
    const yaxis = { visible: false, range: [rows - 0.6, -0.9] };
    return [
      [links, ...nodes],
      { xaxis, yaxis, showlegend: false, margin: { l: 8, r: 8, t: 40, b: 8 } },
    ];
  });
  const cut = `The best ${LINEAGE_ROWS} of ${leaves.length} lines. The tables give every trial's parent.`;
  return card(
    "Which trial came from which",
    null,
    atLeastWide(115 * steps.length, drawn),
    leaves.length > LINEAGE_ROWS && note(cut),
  );
}
