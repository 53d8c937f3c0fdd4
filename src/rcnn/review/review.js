// The page keeps the decisions in its cards, and in the browser's storage so that a reload loses none.
const cards = [...document.querySelectorAll("article")];
const [kindFilter, classFilter] = ["kind", "class"].map(id => document.getElementById(id));
const storageKey = `rcnn-review-${document.body.dataset.review}`;
let current = cards[0];

const shown = () => cards.filter(card => !card.hidden);

function show() {
  for (const card of cards) {
    card.classList.toggle("current", card === current);
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.value === card.dataset.decision);
    }
  }
  const count = decision => cards.filter(card => card.dataset.decision === decision).length;
  document.getElementById("tally").textContent =
    `${shown().length} shown, ${count("accept")} accepted, ${count("dismiss")} dismissed`;
}

function move(step) {
  current = shown()[shown().indexOf(current) + step] ?? current;
  current?.scrollIntoView({ block: "center" });
  show();
}

const undoable = [];

function decide(card, decision) {
  card.dataset.decision = decision;
  current = card;
  show();
  localStorage.setItem(storageKey, JSON.stringify(cards.map(own => own.dataset.decision ?? "")));
}

function answer(card, decision) {
  if (!card) return;
  undoable.push([card, card.dataset.decision ?? ""]);
  decide(card, decision);
}

function undo() {
  if (!undoable.length) return;
  decide(...undoable.pop());
  if (current.hidden) filter();
  move(0);
}

function filter() {
  for (const card of cards) {
    const hasKind = !kindFilter.value || card.dataset.kind === kindFilter.value;
    const hasClass = !classFilter.value || JSON.parse(card.dataset.classes).includes(classFilter.value);
    card.hidden = !(hasKind && hasClass);
  }
  current = shown().find(card => !card.dataset.decision) ?? shown()[0];
  document.activeElement.blur(); // or the next key would choose another entry of the list
  show();
}

function save() {
  const decisions = cards
    .filter(card => card.dataset.decision)
    .map(card => ({ ...JSON.parse(card.dataset.question), decision: card.dataset.decision }));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify({ format: 1, decisions }, null, 2)]));
  link.download = "decisions.json";
  link.click();
}

const keys = {
  a: () => { answer(current, "accept"); move(1); },
  d: () => { answer(current, "dismiss"); move(1); },
  u: undo,
  j: () => move(1),
  k: () => move(-1),
  s: save,
};

document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  keys[event.key.toLowerCase()]?.();
});
for (const card of cards) {
  card.addEventListener("click", ({ target }) => {
    current = card;
    if (target.matches("button")) answer(card, target.value === card.dataset.decision ? "" : target.value);
    show();
  });
}
kindFilter.addEventListener("change", filter);
classFilter.addEventListener("change", filter);
document.getElementById("save").addEventListener("click", save);

filter();
JSON.parse(localStorage.getItem(storageKey) ?? "[]").forEach((decision, n) => (cards[n].dataset.decision = decision));
filter();
