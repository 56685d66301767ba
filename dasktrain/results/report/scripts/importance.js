// Which parameters of a search mattered, as `importance.py` has estimated it.

function basisOf({ finished, cutShort, failed }, metric) {
  const order = [
    finished && `${finished} finished, by ${metric}`,
    cutShort && `${cutShort} pruned or paused, by how far they got and their ${metric} there`,
    failed && `${failed} failed or diverged`,
  ];
  const all = count(finished + cutShort + failed, "trial");
  return `Based on ranking ${all}: ${order.filter(Boolean).join("; then ")}.`;
}

function importanceParts([effects, finished, cutShort, failed], metric) {
  if (!effects.length) {
    const isTooFew = finished + cutShort + failed < run.leastTrials;
    const tooFew = `An estimate takes at least ${run.leastTrials} trials with a result.`;
    return [note(isTooFew ? tooFew : "No trial did better than another.")];
  }
  const rows = effects.map(([name, share, isClear]) => {
    const bar = element("div", { className: isClear ? "bar" : "bar unclear" });
    bar.style.width = percent(share);
    const amount = [percent(share), !isClear && quiet(" may be chance")];
    const track = element("div", { className: "track" }, bar);
    return [element("dt", {}, name), element("dd", {}, track, element("span", {}, amount))];
  });
  const meaning =
    "A bar is the share of the variance in rank that involves the parameter, within the values " +
    "that were tried. What two parameters do together counts for both. A filter changes nothing here.";
  return [
    element("dl", { className: "importance" }, rows.flat()),
    note(`${basisOf({ finished, cutShort, failed }, metric)} ${meaning}`),
  ];
}

function importanceCard(step) {
  if (!step.importances.length || !step.trials.some(hasResult)) return null;
  const names = step.objectives.map(([metric]) => metric);
  const objective = choose("Objective", names);
  const i = objective.selectedIndex;
  const parts = step.importances[i] && importanceParts(step.importances[i], names[i]);
  return card("Which parameters mattered", objective, parts);
}
