#!/usr/bin/env bash
# Installs the programs that tests need: from the system's packages, or else into the virtual environment $1.
venv=$(realpath "$1")
has() { command -v "$1" >/dev/null; }

wanted=()
has bwrap || wanted+=(bubblewrap)
has newuidmap || wanted+=(uidmap)
has busybox || wanted+=(busybox-static)
for program in chromium skopeo slirp4netns strace; do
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

# Debian 12's has no here-documents.
if [ "$(uname)" = Linux ] && ! has buildah; then
    if micromamba create -qy -p "$venv/buildah" -c conda-forge 'buildah>=1.33' >/dev/null 2>&1; then
        ln -sf "$venv/buildah/bin/buildah" "$venv/bin/"
    else
        echo "Tests of builds will be skipped: they need buildah 1.33. See docs/guides/container-tasks.md."
    fi
fi
