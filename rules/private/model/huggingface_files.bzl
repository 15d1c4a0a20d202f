"""The rule `huggingface_files`, which fetches a checkpoint from huggingface.co."""

_WEIGHTS = (".safetensors", ".index.json", ".bin", ".ckpt", ".pt", ".pth")
_BUILD = """\
package(default_visibility = ["//visibility:public"])

exports_files({files})

filegroup(name = {name}, srcs = {weights})
"""

def _is_hex(text, length):
    return len(text) == length and not text.lstrip("0123456789abcdef")

def _token(ctx):
    """Returns HF_TOKEN, checked here because Java's error for a bad header would show the token."""
    token = ctx.os.environ.get("HF_TOKEN", "").strip()
    if any([each <= " " or each > "~" for each in token.elems()]):
        fail("HF_TOKEN holds a space, a line break or a character outside ASCII. Set it to the token alone")
    return token

def _huggingface_files_impl(ctx):
    if not _is_hex(ctx.attr.commit, 40):
        fail("`commit` must be a whole commit hash, since a branch or a tag can move; got {}".format(repr(ctx.attr.commit)))

    # Bazel need not track these variables: the hashes fix the content, whatever serves it.
    endpoint = (ctx.os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = _token(ctx)
    unpinned = {}
    for path, sha256 in ctx.attr.files.items():
        if sha256 and not _is_hex(sha256, 64):
            fail("`files`: {} needs its SHA-256 in hexadecimal, or \"\" to be told it; got {}".format(path, repr(sha256)))
        url = "/".join([endpoint, ctx.attr.repo, "resolve", ctx.attr.commit, path.replace("%", "%25").replace(" ", "%20")])
        auth = {url: {"password": token, "pattern": "Bearer <password>", "type": "pattern"}} if token else {}
        result = ctx.download(url, output = path, sha256 = sha256, auth = auth)
        if not sha256:
            unpinned[path] = result.sha256
    if unpinned:
        fail("`files` needs these hashes: {}".format(unpinned))
    ctx.file("BUILD.bazel", _BUILD.format(
        files = ctx.attr.files.keys(),
        # What the user calls the repository ends its canonical name.
        name = repr(ctx.name.replace("~", "+").rpartition("+")[2]),
        weights = [path for path in ctx.attr.files if path.endswith(_WEIGHTS)],
    ))

huggingface_files = repository_rule(
    implementation = _huggingface_files_impl,
    doc = """Fetches files of a model on huggingface.co, by commit and hash.

`@<name>` holds the checkpoint among them, for `weights`, and `@<name>//:<path>` is any one file.
`HF_ENDPOINT` names a mirror, and `HF_TOKEN` opens a gated or private model.
""",
    attrs = {
        "commit": attr.string(mandatory = True, doc = "The whole hash of a commit."),
        "files": attr.string_dict(mandatory = True, allow_empty = False, doc = "Each file's SHA-256, by its path. An empty one fails with the hash to fill in."),
        "repo": attr.string(mandatory = True, doc = "Such as `facebook/dinov2-small`."),
    },
)
