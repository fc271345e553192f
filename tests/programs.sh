#!/usr/bin/env bash
# Installs the programs that tests need: from the system's packages, or else into the virtual environment $1.
venv=$(realpath "$1")
has() { command -v "$1" >/dev/null; }
has_overlays() { bwrap --help 2>&1 | grep -q -- --overlay; }

wanted=()
has_overlays || wanted+=(bubblewrap)
has busybox || wanted+=(busybox-static)
for program in chromium skopeo umoci slirp4netns strace; do
    has $program || wanted+=($program)
done
if ((${#wanted[@]})) || ! has docker-registry; then
    sudo=$([ "$(id -u)" = 0 ] || echo "sudo -n")
    { $sudo apt-get update -qq && $sudo apt-get install -y -qq "${wanted[@]}"; } >/dev/null 2>&1 \
        || echo "Some tests will be skipped. To run them: sudo apt-get install ${wanted[*]}"
fi

# Only unpacked, as the package would start a service on every interface.
if ! has docker-registry && mkdir -p "$venv/registry" && cd "$venv/registry"; then
    { apt-get download -qq docker-registry && dpkg-deb -x ./*.deb .; } >/dev/null 2>&1 \
        && ln -sf "$PWD/usr/bin/docker-registry" "$venv/bin/"
fi

if [ "$(uname)" = Linux ] && ! has_overlays; then
    if micromamba create -qy -p "$venv/bubblewrap" -c conda-forge 'bubblewrap>=0.11' >/dev/null 2>&1; then
        ln -sf "$venv/bubblewrap/bin/bwrap" "$venv/bin/"
    else
        echo "Tests of images will be skipped: they need bubblewrap 0.11. See docs/images.md."
    fi
fi
