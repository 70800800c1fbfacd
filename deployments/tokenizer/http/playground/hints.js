// Hints for phrases and schemas that would not do what their writer meant.

import { byId, element, typeInto } from "./page.js";
import { linesOf } from "./request.js";
import { schemaHint } from "./schema.js";

const QUOTED = /^["'`“”„‘’«「](.+)["'`“”‘’»」]$/u;
const BULLET = /^(?:[-*•]|\d+[.)])\s+/u;
const REGULAR_EXPRESSION = /\\[bdsw]|\.[*+]\S|\[\w-\w|\(.*\|.*\)|^\/.+\/[a-z]*$/i;
// An item of a list is either in quotes, or runs to the next separator. The comma in 1,000 separates nothing.
const LIST_ITEM = /\s*(?:"[^"]+"|“[^”]+”|(?:\d,\d{3}\b|[^,;|\t，、；،])+)/gu;

/** The phrases that a line would hold if its quotes, commas, brackets and bullets were a list's punctuation. */
function phrasesMeant(line) {
  const items = line.trim().replace(BULLET, "").replace(/^\[(.*[,"'].*)\]$|^[[\]]$/u, "$1").match(LIST_ITEM) ?? [];
  return items.map((item) => item.trim().replace(QUOTED, "$1")).filter(Boolean);
}

function looksLikeList(line) {
  const isPunctuated = /[\p{L}\p{N}]/u.test(line) && phrasesMeant(line).join("\n") !== line.trim();
  return isPunctuated && !REGULAR_EXPRESSION.test(line.trim());
}

// The page only hints, and sends each line as it is, since "Paris, France" may well be one phrase.
function showPhraseHint(box) {
  const lines = linesOf(box);
  const list = lines.find((line) => looksLikeList(line.text));
  const pattern = lines.find((line) => REGULAR_EXPRESSION.test(line.text.trim()));
  const hint = byId(`${box.id}-hint`);
  hint.replaceChildren();
  if (list) {
    const tidy = Object.assign(element("button", "", "Rewrite as plain phrases"), { type: "button" });
    tidy.addEventListener("click", () => {
      const isJsonBracket = (text) => /^\s*[[\]]\s*$/.test(text);
      const tidied = ({ text }) => (looksLikeList(text) || isJsonBracket(text) ? phrasesMeant(text) : [text]);
      typeInto(box, lines.flatMap(tidied).join("\n"));
    });
    hint.append(`Line ${list.number} is read as one phrase, with its quotes, commas or other punctuation. `, tidy);
  } else if (pattern) {
    hint.append(
      `Line ${pattern.number} looks like a regular expression, but is read as plain text. ` +
        "For any ending, use a *, as in delv*. Regular expressions go in the server's policy file.",
    );
  }
}

export function showHint(box) {
  if (box.id.endsWith("_phrases")) showPhraseHint(box);
  if (box.id === "response_format") byId("response_format-hint").textContent = schemaHint();
}
