# The centre's purge of the projects' folders: files that have not changed for a week, and empty folders.
while sleep 10; do
    find /gpfs/projects -mindepth 2 -type f -mtime +6 -delete
    find /gpfs/projects -mindepth 2 -type d -empty -delete
done
