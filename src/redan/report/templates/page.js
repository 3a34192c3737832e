const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 10 });

// A browser would break a command's line inside an option, at its hyphens.
for (const command of document.querySelectorAll("pre")) {
  const pieces = command.textContent.split(/(\S+)/);
  const whole = (word) => Object.assign(document.createElement("span"), { textContent: word });
  command.replaceChildren(...pieces.map((piece, at) => (at % 2 ? whole(piece) : piece)));
}

for (const breakdown of document.querySelectorAll(".breakdown")) {
  const stops = JSON.parse(breakdown.dataset.stops);
  const slider = breakdown.querySelector("input");
  slider.parentElement.hidden = stops.length < 2;
  slider.addEventListener("input", () => {
    const [caption, counts, shares] = stops[slider.value];
    breakdown.querySelector("output").value = slider.ariaValueText = caption;
    breakdown.querySelectorAll(".figures b").forEach((figure, at) => (figure.textContent = shares[at]));
    [...breakdown.querySelector(".bar").children].forEach((part, at) => (part.style.flexGrow = counts[at]));
  });
}

for (const table of document.querySelectorAll(".searchable")) {
  const input = table.querySelector("input");
  const rows = [...table.querySelectorAll("tbody tr")];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  const lookUp = table.dataset.rows && rowFinder(table.dataset.rows, table.querySelector(".found"));
  const filter = () => {
    const query = input.value.trim().toLowerCase();
    const digits = lookUp && query.match(/^(?:row)?\s*#?(\d[\d,]*)$/)?.[1];
    const wanted = digits ? String(Number(digits.replaceAll(",", ""))) : null;
    const words = query.split(/\s+/);
    rows.forEach((row, at) => {
      row.hidden = wanted ? row.cells[0].textContent !== wanted : !words.every((word) => texts[at].includes(word));
    });
    const shown = rows.filter((row) => !row.hidden).length;
    const count = `${number(shown)} of the ${number(rows.length)} listed match “${input.value.trim()}”`;
    table.querySelector("output").value = query && !wanted ? count : "";
    table.querySelector(".scroll").hidden = !shown;
    input.parentElement.classList.toggle("filtering", Boolean(query));
    if (lookUp) lookUp(wanted);
  };
  input.addEventListener("input", filter);
  input.parentElement.hidden = false;
  filter();
}

// A function that shows one row of the audit in `card`. `packed` is what lookup.py made.
function rowFinder(packed, card) {
  const [sentence, picker, list] = card.children;
  let unpacked, asked;
  const unpack = () => {
    const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  };
  const show = async (wanted) => {
    card.hidden = !(asked = wanted);
    if (!wanted) return;
    const text = await (unpacked ??= unpack());
    const wording = JSON.parse(text.slice(0, text.indexOf("\n")));
    const [file] = picker.lastChild.files;
    const start = `{"row": ${wanted},`;
    const line = await findLine(file ?? new Blob([text]), start);
    if (asked !== wanted) return;
    // The last line says whether the page had no room for more rows.
    picker.hidden = Boolean(line || file) || !text.endsWith("cut\n");
    const row = line ? JSON.parse(line.replace(/(": -?)Infinity/g, (_, before) => `${before}1e999`)) : { status: picker.hidden ? "absent" : "cut", edits: {} };
    const said = [wording[row.status], row.status !== "evaded" && row.upper ? wording.dearer : ""].join(" ");
    sentence.textContent = `Row ${wanted} ${said.replace(/\{(\w+)\}/g, (_, key) => number(row[key]))}`;
    list.replaceChildren(...Object.keys(row.edits).map((name) => editItem(name, row, wording.says)));
  };
  picker.addEventListener("change", () => show(asked));
  return show;
}

// The first line that begins with `start`. A file of any size is read a piece at a time.
async function findLine(file, start) {
  const reader = file.stream().pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    const found = lines.find((line) => line.startsWith(start));
    if (found) return found;
  }
}

function editItem(name, row, says) {
  const cell = (value) => (typeof value === "number" ? number(value) : (value ?? "empty"));
  const old = row.old?.[name], change = row.edits[name] - old;
  const phrase = Object.hasOwn(says, name) && typeof old === "number" && says[name][change > 0 ? 0 : 1];
  const amount = number(Number(Math.abs(change).toPrecision(6)));
  const words = phrase ? ` (${phrase.replaceAll("{}", amount).replaceAll("(s)", amount === "1" ? "" : "s")})` : "";
  const item = document.createElement("li");
  item.textContent = `${name}: ${row.old ? `${cell(old)} → ` : "set to "}${cell(row.edits[name])}${words}`;
  return item;
}
