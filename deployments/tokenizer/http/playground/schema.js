// Reading the JSON schema box.

import { Problem, byId } from "./page.js";

export const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "mountain": {"type": "string"},
    "country": {"type": "string"}
  },
  "required": ["mountain", "country"],
  "additionalProperties": false
}`;

const words = (text) => text.split(/\s+/);

// JSON Schema's keywords, by what their values are.
const NAMED_SCHEMAS = words("properties patternProperties dependentSchemas $defs definitions");
const SCHEMAS = words(`items prefixItems additionalItems unevaluatedItems contains additionalProperties propertyNames
  unevaluatedProperties allOf anyOf oneOf not if then else`);
const LIMITS = words(`type enum const $ref $dynamicRef required dependentRequired dependencies pattern format multipleOf
  minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems uniqueItems minContains
  maxContains minProperties maxProperties`);
const NOTES = words(`$schema $id id $anchor $dynamicAnchor $comment title description default examples deprecated
  readOnly writeOnly contentEncoding contentMediaType contentSchema`);
const LIMITING = [...NAMED_SCHEMAS, ...SCHEMAS, ...LIMITS].filter((key) => key !== "$defs" && key !== "definitions");
const KNOWN = new Set([...NAMED_SCHEMAS, ...SCHEMAS, ...LIMITS, ...NOTES]);

// The keys under which OpenAI's and vLLM's requests hold a schema, a wrapped schema or a function's parameters.
const WRAPPERS = words("json_schema schema format json function parameters");

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

function unwrapped(value) {
  if (value.type === "json_object") return { type: "object" };
  if (value.type && value.type !== "json_schema" && value.type !== "function") return value;
  const inRequest = [value.response_format, value.structured_outputs, value.text?.format].find(isObject);
  if (inRequest) return unwrapped(inRequest);
  // With a second object beside it, a key such as "format" is more likely the name of a property.
  const [key, ...others] = Object.keys(value).filter((each) => isObject(value[each]));
  return WRAPPERS.includes(key) && !others.length ? unwrapped(value[key]) : value;
}

export function readSchema() {
  const box = byId("response_format");
  let typed;
  try {
    typed = JSON.parse(box.value);
  } catch (error) {
    throw new Problem(`JSON schema: it is not valid JSON. ${error.message}.`, box);
  }
  if (!isObject(typed)) throw new Problem('JSON schema: it must be an object, such as {"type": "string"}.', box);
  return unwrapped(typed);
}

function unknownKeywords(schema) {
  if (!isObject(schema)) return [];
  const parts = [
    ...NAMED_SCHEMAS.flatMap((key) => (isObject(schema[key]) ? Object.values(schema[key]) : [])),
    ...SCHEMAS.flatMap((key) => schema[key]),
  ];
  const own = Object.keys(schema).filter((key) => !KNOWN.has(key) && !key.startsWith("x-"));
  return [...own, ...parts.flatMap(unknownKeywords)];
}

/** JSON Schema ignores what it does not know, so a schema can be valid and still allow more than was meant. */
export function schemaHint() {
  let schema;
  try {
    schema = readSchema();
  } catch {
    return ""; // It may be half typed. Run names the fault.
  }
  if (!LIMITING.some((key) => key in schema)) {
    return (
      "This schema has no keyword that limits the reply, so any JSON fits it. " +
      'To ask for keys, write {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
    );
  }
  const [unknown] = unknownKeywords(schema);
  if (unknown !== undefined) return `${JSON.stringify(unknown)} is not a keyword of JSON Schema, so it has no effect.`;
  if (!["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"].some((key) => key in schema)) {
    return 'This schema has no "type", so a value of any other type fits it too. Add one, such as "type": "object".';
  }
  return "";
}
