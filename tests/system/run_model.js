// Runs an ONNX model on the inputs in one JSON file, and prints its outputs as JSON. An int64 is written as text.
const fs = require("node:fs");
const ort = require("onnxruntime-node");

function toTensor({ type, values }) {
  return new ort.Tensor(type, type === "int64" ? values.map(BigInt) : values, [values.length]);
}

function toValues(tensor) {
  return Array.from(tensor.data, (value) => (typeof value === "bigint" ? value.toString() : value));
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
}

async function main(modelPath, inputsPath) {
  const session = await ort.InferenceSession.create(modelPath);
  const inputs = mapValues(JSON.parse(fs.readFileSync(inputsPath, "utf8")), toTensor);
  console.log(JSON.stringify(mapValues(await session.run(inputs), toValues)));
}

main(...process.argv.slice(2));
