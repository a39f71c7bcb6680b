# Runs in a job's confinement, and copies its image to FOLDER/root. That is a folder, a SIF or a SquashFS file.
# usage: unpack_image.sh RUNTIME IMAGE FOLDER
set -e
runtime=$1 image=$2 folder=$3
if [ -d "$image" ]; then
    exec cp -R --preserve=mode,timestamps,links -- "$image/." "$folder/root"
fi
partition=$("$runtime" sif list "$image" 2>/dev/null | sed -n 's/^\([0-9]*\) .*|FS (Squashfs\/\*System\/.*/\1/p')
if [ -n "$partition" ]; then
    "$runtime" sif dump "$partition" "$image" >"$folder/partition"
    image=$folder/partition
fi
# Only root can make the devices that some images have in /dev, so the pattern matches every other name.
unsquashfs -no-progress -no-xattrs -processors 1 -dest "$folder/root" -regex "$image" \
    '^([^d]|d[^e]|de[^v]|dev.|de?$)' >/dev/null
mkdir "$folder/root/dev"
rm -f "$folder/partition"
