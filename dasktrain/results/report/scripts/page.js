// The page, from top to bottom.

const BEST_SHOWN = 5;
const TILES = 6;

const goal = (step) => step.objectives.map(([metric, way]) => `${way} ${metric}`).join(", ");

function tally(step) {
  const groups = [...grouped(step.trials, (trial) => trial.status)];
  const counts = groups.map(([status, { length }]) => `${length} ${statusWord(status)}`);
  return counts.join(", ") || "no trials yet";
}

function pickedNote({ type, trials, metrics }) {
  const rivals = trials.filter((trial) => trial.scoreOf.size).length;
  const text = `The best ${metrics[0]} was picked from ${count(rivals, "trial")}, so it is optimistic.`;
  return type === "search" && rivals > 1 && note(text);
}

function bestCard(step) {
  const title = step.status === "finished" ? step.name : `${step.name}, so far`;
  if (hasRepeats(step)) return bestSettingCard(title, step);
  const [best] = step.kept;
  const metrics = metricColumns(step);
  const columns = [
    trialColumn,
    outdatedColumn,
    unitColumn,
    ...metrics,
    ...hpColumns(step),
    parentColumn,
    { name: "weights", value: weightsOf },
  ];
  const tiles = metrics.slice(0, TILES).map((column) => [column.name, shownIn(column, best)]);
  const ranked = step.objectives.length > 0;
  const which = `${Math.min(BEST_SHOWN, step.kept.length)} of ${step.kept.length} kept`;
  const order = ranked ? `by ${goal(step)}` : "by number, as the step has no objectives";
  return card(
    title,
    quiet(`${which}, ${order}`),
    ranked && facts([["best", `#${best.number}`], ["made by", best.outdated], ...tiles], "tiles"),
    table(columns, step.kept.slice(0, BEST_SHOWN)),
    pickedNote(step),
  );
}

// The results of a pipeline are those of the steps that no later step has built on.
function bestCards() {
  const keeping = run.steps.filter((step) => step.kept.length);
  const builtOn = new Set(keeping.flatMap((step) => step.parentSteps));
  const last = keeping.filter((step) => !builtOn.has(step.name));
  const cardOf = (step) => within(step.name, () => bestCard(step));
  return last.length ? last.reverse().map(cardOf) : [note("No trial has been kept yet.")];
}

function stepCards(step) {
  const message = step.message && pre(step.message);
  if (!step.trials.length) return [message || note("This step has no trials yet.")];
  const filter = filterOf(step);
  const at = (name, make, ...more) => within(name, () => make(step, filter.trials, ...more));
  const plots = [
    at("pareto", paretoCard),
    at("progress", progressCard),
    at("curves", curvesCard, tickedIn(step)),
  ];
  return [
    message,
    step.trials.length > 1 && within("filter", () => filterBar(step, filter)),
    at("repeats", repeatsCard),
    element("div", { className: "pair" }, plots),
    at("trials", trialsCard),
    at("importance", importanceCard),
    at("parameters", parametersCard),
    within("parallel", () => parallelCard(step, filter)),
    at("two parameters", twoParametersCard),
    within("ensemble", () => ensembleCard(step.trials[0])),
  ];
}

function section(id, title, cards, ...beside) {
  const shown =
    cards.some(Boolean) && element("section", { id }, element("h2", {}, title, beside), cards);
  return shown ? [{ id, title, shown }] : [];
}

function stepSection(step, i) {
  const about = [
    step.type,
    tally(step),
    step.parts && `each in ${step.parts}`,
    duration(step.seconds),
  ];
  const summary = quiet(about.filter(Boolean).join(" · "));
  return section(`step-${i}`, step.name, stepCards(step), statusMark(step.status), summary);
}

// The time during which any attempt was running. Attempts overlap, so their sum would be too large.
function secondsAtWork() {
  const bars = run.bars.toSorted((a, b) => a.start - b.start);
  let [seconds, until] = [0, -Infinity];
  for (const { start, end } of bars) {
    seconds += Math.max(0, end - Math.max(start, until));
    until = Math.max(until, end);
  }
  return seconds;
}

function page() {
  const fixed = (id, title, make) => within(id, () => section(id, title, make()), run.changes);
  const sections = [
    ...fixed("best", "Best models", bestCards),
    ...run.steps.flatMap((step, i) =>
      within(`step ${step.name}`, () => stepSection(step, i), step.changes),
    ),
    ...fixed("lineage", "Lineage", () => [lineageCard()]),
    ...fixed("timeline", "Timeline", () => [timelineCard()]),
    ...fixed("nodes", "Nodes", () => [nodesCard()]),
    ...fixed("failures", "Failures", failureCards),
    ...fixed("log", "Log", () => [masterLogCard()]),
  ];
  const about = [
    count(run.steps.length, "step"),
    count(run.trials.length, "trial"),
    duration(secondsAtWork()),
    `began ${clock(run.start)}`,
    `as of ${clock(run.written)}`,
  ];
  const links = sections.map(({ id, title }) => element("a", { href: `#${id}` }, title));
  const main = element(
    "main",
    {},
    element("h1", {}, run.name, statusMark(run.status), quiet(about.join(" · "))),
    run.message && pre(run.message),
    sections.map((each) => each.shown),
  );
  const allRuns = run.live && element("a", { href: addressOf("/") }, "‹ All runs");
  return [element("nav", {}, allRuns, links), main, troubleBanner(), trialDialog()];
}

function redrawAll() {
  view.version++;
  render();
}

take(JSON.parse(document.getElementById("contents").textContent));
render();
scrollTo(0, view.get("scroll", 0));
addEventListener("scroll", () => (hideTooltip(), view.note("scroll", scrollY)));
matchMedia("(prefers-color-scheme: dark)").onchange = redrawAll;
narrowWindow.onchange = redrawAll;
if (run.live) keepPolling(LIVE_SECONDS, wanted, takeUpdate);
