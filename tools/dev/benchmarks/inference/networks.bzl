"""The inference benchmark's networks, and the sizes that each is timed at.

benchmark.py runs this file too, so it must be both Starlark and Python.
"""

def _network(factory, inputs, dims = {"batch": (1, 8)}, sizes = [{"batch": 1}, {"batch": 8}], held_out = False, **factory_args):
    return dict(factory = factory, factory_args = factory_args, inputs = inputs, dims = dims, sizes = sizes, held_out = held_out)

def _classifier(architecture, held_out = False):
    return _network("classifier", "images", held_out = held_out, architecture = architecture)

def _text_encoder(sizes, **more):
    dims = {"batch": (1, 8), "tokens": (16, 512)}
    return _network("TextEncoder", "texts", dims, [dict(batch = batch, tokens = tokens) for batch, tokens in sizes], **more)

# Do not profile a network that is `held_out`. It shows how far gains carry over to users' models.
NETWORKS = {
    "resnet18": _classifier("resnet18"),
    "efficientnet_b0": _classifier("efficientnet_b0"),
    "regnetx_800mf": _classifier("regnetx_008"),
    "deit_tiny": _classifier("deit_tiny_patch16_224"),
    "unet": _network("UNet", "small_images"),
    "minilm": _text_encoder([(1, 16), (8, 128)], architecture = "bert", hidden_size = 384, num_hidden_layers = 6, num_attention_heads = 12, intermediate_size = 1536),
    "lstm": _network("Tagger", "sequences", {"batch": (1, 8), "steps": (1, 512)}, [dict(batch = 1, steps = 100), dict(batch = 8, steps = 100)]),
    "dlrm": _network("Recommender", "clicks", {"batch": (1, 256)}, [{"batch": 1}, {"batch": 256}]),
    "resnet50": _classifier("resnet50", held_out = True),
    "mobilenet_v3": _classifier("mobilenetv3_large_100", held_out = True),
    "distilbert": _text_encoder([(1, 512), (8, 32)], architecture = "distilbert", held_out = True),
    "whisper_tiny": _network("SpeechEncoder", "spectrograms", held_out = True),
}

# The artifacts of each network, by suffix.
ARTIFACTS = ["tvm", "aoti", "tvm_int8"]
