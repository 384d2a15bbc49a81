"""Builds the wheels, source packages and images that tests use, with no index and no registry."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import tarfile
import zipfile

BUSYBOX = shutil.which("busybox")
_APPLETS = (
    "sh",
    "env",
    "sleep",
    "cat",
    "ls",
    "id",
    "true",
    "false",
    "touch",
    "setsid",
    "grep",
    "tty",
)


def wheel(folder, name, version="1.0", requires=()):
    """The package has a `VERSION`, and a command of its own name that prints it."""
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


class SlowProject:
    """A source package whose build notes its pid, waits for `finish`, and may then fail."""

    def __init__(self, folder, fails=False):
        self.path, self._gate, self._log = folder / "slow", folder / "built", folder / "builds"
        built = wheel(folder / "prebuilt", "slow")
        self.path.mkdir()
        self._log.touch()
        (self.path / "pyproject.toml").write_text(
            '[project]\nname = "slow"\nversion = "1.0"\n'
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        )
        (self.path / "backend.py").write_text(f"""
import os, shutil, sys, time
def build_wheel(target, *_, **__):
    with open({str(self._log)!r}, "a") as log:
        print(os.getpid(), file=log)
    while not os.path.exists({str(self._gate)!r}):
        time.sleep(0.02)
    if {fails}:
        sys.exit("nvcc is missing")
    return os.path.basename(shutil.copy({str(built)!r}, target))
""")

    def builds(self):
        return list(map(int, self._log.read_text().split()))

    def finish(self):
        self._gate.touch()


def _tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name in ("blobs", "blobs/sha256"):
            info = tarfile.TarInfo(name)
            info.type, info.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(info)
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def _layer():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name in ("tools", "bin", "etc"):
            info = tarfile.TarInfo(name)
            info.type, info.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(info)
        tar.add(BUSYBOX, "tools/busybox")
        for name in ("bin/sh", *(f"tools/{applet}" for applet in _APPLETS)):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, "../tools/busybox"
            tar.addfile(info)
        info = tarfile.TarInfo("etc/image")
        info.size, info.uid = len(text := b"in the image\n"), 1234
        tar.addfile(info, io.BytesIO(text))
    return data.getvalue()


def image(path, kind="docker-archive"):
    """Writes an image of BusyBox, whose programs are found only through the image's own PATH."""

    def blob(data, media_type):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        members[f"blobs/sha256/{digest}"] = data
        media_type = f"application/vnd.oci.image.{media_type}"
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    members = {}
    layer = blob(_layer(), "layer.v1.tar")
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/tools:/usr/bin", "ORIGIN=image"], "Entrypoint": ["false"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    config = blob(config, "config.v1+json")
    if kind == "docker-archive":
        layer_name, config_name = members
        manifest = [{"Config": config_name, "RepoTags": [], "Layers": [layer_name]}]
        return _tar(path, members | {"manifest.json": json.dumps(manifest).encode()})
    manifest = blob({"schemaVersion": 2, "config": config, "layers": [layer]}, "manifest.v1+json")
    index = json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()
    layout = b'{"imageLayoutVersion": "1.0.0"}'
    return _tar(path, members | {"index.json": index, "oci-layout": layout})


def sif(path, apptainer):
    archive = image(path.with_suffix(".tar"))
    argv = [apptainer, "--silent", "build", "--disable-cache", path, f"docker-archive:{archive}"]
    subprocess.run(argv, check=True)
    return path
