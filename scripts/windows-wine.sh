# shellcheck shell=bash disable=SC2154
# For scripts/windows: Wine, and a folder laid out as ComfyUI's Windows portable is.

jail=$cache/wine
prefix=$cache/prefix
portable=$cache/portable
site=$portable/python_embeded/Lib/site-packages

set_up_wine() {
    once wine install_wine
    once python install_python
    install_comfyui
}

# once NAME COMMAND: runs the command unless it has succeeded before. It must cope with its own half-done work.
once() {
    [ -e "$cache/$1.done" ] && return
    echo "Installing $1 into $cache"
    "${@:2}"
    touch "$cache/$1.done"
}

# Wine 10, in a Debian 13 of its own.
install_wine() {
    apt_install debootstrap
    "${root[@]}" rm -rf --one-file-system "$jail"
    "${root[@]}" debootstrap --variant=minbase --include=wine,wine64 trixie "$jail" >/dev/null
}

# Like portable's, it has no import library and no headers, and a ._pth file makes it ignore PYTHONPATH.
install_python() {
    need micromamba "Install it"
    local python=$portable/python_embeded
    rm -rf "$python"
    micromamba create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.12
    rm -rf "${python:?}"/{lib,libs,include} # `lib` would hide `Lib`.
    cp --remove-destination "$python"/Library/bin/*.dll "$python" # Some are hard links into micromamba's cache.
    printf '%s\n' . Lib DLLs 'import site' >"$python/python312._pth"
}

# A copy of your ComfyUI, or else of the oldest, with its packages and without this pack.
install_comfyui() {
    local oldest comfyui
    oldest=$(find_comfyui oldest)
    comfyui=$(find_comfyui auto)
    mkdir -p "$prefix/drive_c/users/wine/AppData/Local/lorasafe"
    rsync -a --exclude=__pycache__ "$oldest" "$prefix/drive_c/users/wine/AppData/Local/lorasafe/"
    rsync -a --delete --include=/custom_nodes/ComfyUI-{GGUF,KJNodes} --exclude={.git,__pycache__,/.venv,/venv} \
        --exclude='/'{custom_nodes,input,models,output,user}'/*' "$comfyui/" "$portable/ComfyUI/"
    mkdir -p "$portable/ComfyUI/custom_nodes"
    rm -rf "$portable/ComfyUI/custom_nodes/lora_safe_compile" "$site"/lorasafe "$site"/lora_safe_compile-*

    # Windows' torch on PyPI is for the CPU, so NVRTC and cuBLASLt come by themselves.
    { grep -sv '^comfyui[-_]' "$comfyui/requirements.txt" || true; } |
        "$tools/uv" pip install --quiet --system-certs --python "$tools/python" --target "$site" --only-binary :all: \
            --python-platform x86_64-pc-windows-msvc --python-version 3.12 \
            --group comfyui --group test --requirements - pip 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.1.*'
}

find_comfyui() {
    PYTHONPATH=python "$tools/python" -c 'import sys; from lorasafe import installs; print(installs.find(sys.argv[1]))' "$1"
}

# portable_python FOLDER ARGUMENTS: runs in that folder. Its mounts are its own, and end with it.
portable_python() {
    # numpy needs Microsoft's C runtime, and torch's OpenMP cannot read Wine's list of processors.
    local environment=(
        PATH=/usr/bin:/bin LANG=C.UTF-8 USER=wine HOME="$prefix" WINEPREFIX="$prefix" WINEDEBUG=-all
        WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winewayland.drv=' KMP_AFFINITY=disabled OMP_WAIT_POLICY=PASSIVE
    )
    # shellcheck disable=SC2016
    "${root[@]}" unshare --mount sh -ec '
        for folder in "$1" "$2" /dev /proc /sys /tmp; do mkdir -p "$0$folder"; mount --rbind "$folder" "$0$folder"; done
        shift 2
        exec "$@"' "$jail" "$cache" "$1" \
        chroot --userspec="$(id -u):$(id -g)" "$jail" env -i -C "$1" "${environment[@]}" \
        wine "$portable/python_embeded/python.exe" -s "${@:2}" </dev/null 2>&1 | cat
}
