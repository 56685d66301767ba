// A single trial, in a tooltip or in a dialog.

function trialSummary(trial, extra = []) {
  const about = [
    ["status", statusWord(trial.status)],
    ["made by", trial.outdated],
    ["unit", trial.unit],
    ...extra,
  ];
  const why = ["cause", trial.status === "error" ? trial.message?.cause : null];
  return [
    element("h3", {}, nameOf(trial)),
    facts([...about, why, ...scoresOf(trial).slice(0, 4), ...hpsOf(trial)]),
  ];
}

function attemptFacts(trial) {
  return trial.attempts
    .toSorted((a, b) => a.start - b.start)
    .map(({ start, end, place, part, outcome, message }, i) => [
      `attempt ${i + 1}${part ? `, ${part}` : ""}`,
      [
        `${clock(run.start + start)}, ${duration(end - start)} on ${place}; `,
        outcomeWord(outcome),
        message && `: ${message.cause}`,
      ],
    ]);
}

const folded = (title, text) =>
  element("details", {}, element("summary", {}, title), element("pre", {}, text));

function showTrial(trial) {
  document.querySelector("dialog")?.close();
  hideTooltip();
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  const folder = `workers/${trial.step.name}/${trial.number}${trial.parts.length ? "/*" : ""}`;
  const retried = trial.attempts.filter((bar) => bar.outcome === "retried" && bar.message);
  const dialog = element(
    "dialog",
    { className: "card" },
    element("header", {}, element("h3", {}, nameOf(trial)), statusMark(trial.status), close),
    facts([
      ...scoresOf(trial, String),
      ...hpsOf(trial).map(([name, value]) => [name, value?.toString()]),
      ["made by", trial.outdated],
      ["unit", trial.unit],
      ["parent", linkOrName(trial.from, parentName(trial))],
      ["children", trial.children.length ? trialLinks(trial.children) : null],
      ...attemptFacts(trial),
      ["weights", weightsOf(trial)],
      ["log", trial.attempts.length ? `${folder}/log.txt` : null],
    ]),
    trial.message && element("pre", {}, trial.message.text),
    retried.map((bar) => folded(`failed before: ${bar.message.cause}`, bar.message.text)),
    partsCard(trial),
    ensembleCard(trial),
    curvesCard(trial.step, [trial]),
    trial.desc && folded("desc", trial.desc),
  );
  closeOnBackdrop(dialog);
  dialog.onclose = () => {
    dialog.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
    hideTooltip();
    dialog.remove();
  };
  document.body.append(dialog);
  dialog.showModal();
}

// The dialog is the target of clicks on its backdrop, but also of those on its own padding, and of
// a drag that began inside it.
function closeOnBackdrop(dialog) {
  function isOutside({ target, clientX: x, clientY: y }) {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    return target === dialog && (x < left || x > right || y < top || y > bottom);
  }
  let beganOutside = false;
  dialog.addEventListener("pointerdown", (event) => (beganOutside = isOutside(event)), true);
  dialog.addEventListener("click", (event) => beganOutside && isOutside(event) && dialog.close());
}

const tooltip = element("div", { id: "tooltip", className: "card", hidden: true });

function showTooltip(children, { clientX, clientY }) {
  (document.querySelector("dialog[open]") ?? document.body).append(tooltip);
  tooltip.replaceChildren(...children);
  tooltip.hidden = false;
  Object.assign(tooltip.style, { left: 0, top: 0 });
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = clientX + width + 30 < innerWidth ? clientX + 14 : clientX - width - 14;
  const top = Math.min(clientY + 14, innerHeight - height - 8);
  Object.assign(tooltip.style, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
}

function hideTooltip() {
  tooltip.hidden = true;
}
