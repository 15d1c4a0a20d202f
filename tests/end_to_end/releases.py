"""Makes the forms in which these rules are handed out, from the checkout as it is now."""

import re
import shutil

from workspaces import CHECKOUT, run

VERSION = re.search(r'(?m)^version = "(.*)"', (CHECKOUT / "pyproject.toml").read_text())[1]
NAME = f"rules_torch_export-{VERSION}"


def commit_checkout(copy):
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=copy)
    return copy


def write_archive(repository, folder):
    run(repository / "tools/release", VERSION, folder)
    return folder / f"{NAME}.tar.gz"


def archive_override(archive):
    fields = f'urls = ["{archive.as_uri()}"], strip_prefix = "{NAME}"'
    return f'archive_override(module_name = "rules_torch_export", {fields})'


def git_override(repository):
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    fields = f'remote = "{repository.as_uri()}", commit = "{commit}"'
    return f'git_override(module_name = "rules_torch_export", {fields})'
