"""The rule `huggingface_files`, which fetches a checkpoint from huggingface.co."""

_WEIGHTS = (".safetensors", ".index.json", ".bin", ".ckpt", ".pt", ".pth")
_UNRESERVED = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~/"
_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files({files})

filegroup(name = {name}, srcs = {weights}, data = {files})
"""

def _is_hex(text, length):
    return len(text) == length and not text.lstrip("0123456789abcdef")

def _as_utf8(text):
    """Returns the text as bytes of UTF-8, as BUILD files have it. Bazel 7 decodes those of MODULE.bazel."""
    wide = [hash(each) for each in text.elems() if each > "\177"]  # A character's hash is its code.
    if not wide or (len(wide) > 1 and max(wide) < 0x100 and wide[1] < 0xC0):
        return text
    values = []
    for code in [hash(each) for each in text.elems()]:
        if code < 0x80:
            values.append(code)
        elif code < 0x800:
            values += [0xC0 | code >> 6, 0x80 | code & 0x3F]
        else:
            values += [0xE0 | code >> 12, 0x80 | code >> 6 & 0x3F, 0x80 | code & 0x3F]
    return json.decode('"{}"'.format("".join(["\\u00" + _hex(value) for value in values])))

def _hex(byte):
    return ("0%X" % byte)[-2:]

def _quoted(path):
    return "".join([each if each in _UNRESERVED else "%" + _hex(hash(each)) for each in path.elems()])

def _token(ctx):
    """Returns the token that huggingface_hub would send, or an empty string."""
    env = ctx.os.environ
    home = env.get("HF_HOME") or (env.get("XDG_CACHE_HOME") or "~/.cache") + "/huggingface"
    saved = env.get("HF_TOKEN_PATH") or home + "/token"
    saved = ctx.path(env.get("HOME", "") + saved[1:] if saved.startswith("~/") else saved)
    source, token = "HF_TOKEN", (env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN") or "").strip()
    if not token and saved.exists:
        source, token = saved, ctx.read(saved, watch = "no").strip()

    # Java's error for a bad header would show the token.
    if any([each <= " " or each > "~" for each in token.elems()]):
        fail("{} holds a space, a line break or a character outside ASCII. Set it to the token alone".format(source))
    return "" if env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE") else token

def _auth(url, token):
    return {url: {"password": token, "pattern": "Bearer <password>", "type": "pattern"}} if token else {}

def _download(ctx, url, token, **kwargs):
    # The first try also finds a file in Bazel's cache, without the network.
    result = ctx.download(url, auth = _auth(url, token), allow_fail = True, **kwargs)
    if result.success:
        return result
    script = ctx.path(Label("//tools/torch_huggingface:final_url.py"))
    url = ctx.execute(["python3", "-I", "-B", script, url], environment = {"HF_TOKEN": token}).stdout.strip() or url
    return ctx.download(url, auth = _auth(url, token), **kwargs)

def _huggingface_files_impl(ctx):
    if not _is_hex(ctx.attr.commit, 40):
        fail("`commit` must be a whole commit hash, since a branch or a tag can move; got {}".format(repr(ctx.attr.commit)))

    # Bazel need not track these variables: the hashes fix the content, whatever serves it.
    endpoint = (ctx.os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = _token(ctx)
    unpinned = {}
    files = {_as_utf8(path): sha256 for path, sha256 in ctx.attr.files.items()}
    for path, sha256 in files.items():
        if sha256 and not _is_hex(sha256, 64):
            fail("`files`: {} needs its SHA-256 in hexadecimal, or \"\" to be told it; got {}".format(path, repr(sha256)))
        url = "/".join([endpoint, ctx.attr.repo, "resolve", ctx.attr.commit, _quoted(path)])
        result = _download(ctx, url, token, output = path, sha256 = sha256)
        if not sha256:
            unpinned[path] = result.sha256
    if unpinned:
        fail("`files` needs these hashes: {}".format(unpinned))
    ctx.file("BUILD.bazel", legacy_utf8 = False, content = _BUILD.format(
        files = files.keys(),
        # What the user calls the repository ends its canonical name.
        name = repr(ctx.name.replace("~", "+").rpartition("+")[2]),
        weights = [path for path in files if path.endswith(_WEIGHTS)],
    ))

huggingface_files = repository_rule(
    implementation = _huggingface_files_impl,
    doc = """Fetches files of a model on huggingface.co, by commit and hash.

`bazel run @rules_torch_export//tools/torch_huggingface:pin -- <owner>/<model>` prints the call.
`@<name>` gives `huggingface_model` and `data` all the files, and `weights` the checkpoint among them.
`@<name>//:<path>` is any one file.

`HF_ENDPOINT` names a mirror. A gated or private model needs `HF_TOKEN`, or the token that `hf auth login` saved.
The token goes only to that host.
""",
    attrs = {
        "commit": attr.string(mandatory = True, doc = "The whole hash of a commit."),
        "files": attr.string_dict(mandatory = True, allow_empty = False, doc = "Each file's SHA-256, by its path. An empty one fails with the hash to fill in."),
        "repo": attr.string(mandatory = True, doc = "Such as `facebook/dinov2-small`."),
    },
)
