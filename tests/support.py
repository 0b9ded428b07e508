"""Small models, images and independent ways to run them."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from click.testing import CliRunner
from PIL import Image

from trtcalib.cli.main import main
from trtcalib.stats.input_patches import InputPatches

ROOT = Path(__file__).parent.parent
TRTCALIB_COMMAND = [sys.executable, "-m", "trtcalib"]


def sample_normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def create_random_weights(*shape, seed=0):
    """Return random weights that preserve the magnitude of activations."""
    return sample_normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)


def make_model(text, opset=17, **weights):
    """Parse ONNX's text form. Each node is named after its output, with `_node` added."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    for name, value in weights.items():
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_node"
    return model


def save_model(path, text, opset=17, **weights):
    onnx.save(make_model(text, opset, **weights), path)
    return Path(path)


def save_classifier(path, batch="N", classes=5, seed=0):
    """A residual block and a linear head, for 16x16 RGB."""
    return save_model(
        path,
        f"""g (float[{batch},3,16,16] x) => (float[{batch},{classes}] logits) {{
            a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r = Relu(a)
            b = Conv<pads=[1,1,1,1]>(r, w2)
            s = Add(b, r)
            t = Relu(s)
            p = GlobalAveragePool(t)
            f = Flatten(p)
            logits = Gemm<transB=1>(f, w3, b3)
        }}""",
        w1=create_random_weights(16, 3, 3, 3, seed=seed),
        b1=sample_normal(16, scale=0.1),
        w2=create_random_weights(16, 16, 3, 3, seed=1),
        w3=4 * create_random_weights(classes, 16, seed=2),
        b3=sample_normal(classes, scale=0.1),
    )


def create_input_patches(rows, sample_ranks):
    """Return `InputPatches` that hold `rows` [row, channel, kernel position]."""
    patches = InputPatches.create_empty(np.zeros(rows.shape, np.uint16))
    patches.store_rows(0, np.ascontiguousarray(rows, np.float32), sample_ranks)
    return patches


def save_conv(path, shape="N,3,16,16", channels=3):
    """One 1x1 convolution."""
    text = f"g (float[{shape}] x) => (float[?,4,?,?] y) {{ y = Conv(x, w) }}"
    return save_model(path, text, w=create_random_weights(4, channels, 1, 1))


def create_test_image(seed, size=(16, 16)):
    """Smooth color noise, with a brightness and contrast of its own."""
    rng = np.random.default_rng(seed)
    coarse = rng.uniform(40, 215, 3) + rng.uniform(5, 60) * rng.standard_normal((6, 6, 3))
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize(size)


def save_images(directory, count, start=0, suffix=".png"):
    directory.mkdir(parents=True, exist_ok=True)
    for i in range(start, start + count):
        create_test_image(i).save(directory / f"{i:04}{suffix}")
    return directory


def load_unit_tensors(directory):
    """Return what the preset `unit` gives for 16x16 images, computed with NumPy alone."""
    pixels = np.stack([np.asarray(Image.open(file)) for file in sorted(directory.iterdir())])
    return (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)


def run_onnx(model, feed, everything=False):
    """Run a model or a file node by node, with no optimization."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model if isinstance(model, onnx.ModelProto) else onnx.load(model))
    if everything:
        known = {output.name for output in proto.graph.output}
        names = (name for node in proto.graph.node for name in node.output if name not in known)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = feed if isinstance(feed, dict) else {session.get_inputs()[0].name: feed}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True)) | (feed if everything else {})


def get_first_output(model, feed):
    return next(iter(run_onnx(model, feed).values()))


def compute_sqnr_db(expected, actual):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(
        np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-300)
    )


def count_dequantized_inputs(path):
    """Return the nodes of a Q/DQ file that read a DequantizeLinear, with how many they read."""
    nodes = onnx.load(path).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return {n.name: count for n in nodes if (count := sum(name in dequantized for name in n.input))}


def read_all_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def invoke_cli(*arguments, code=0):
    """Run a command in this process, and require the exit code `code`, unless that is None."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert code is None or result.exit_code == code, result.output
    return result


def invoke_cli_json(*arguments, code=0):
    return json.loads(invoke_cli(*arguments, "--json", code=code).stdout)
