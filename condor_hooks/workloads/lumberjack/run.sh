#!/bin/sh
# Start this once on each node of an allocation, as with: srun --ntasks-per-node=1 --whole FOLDER/run.sh
folder=$(cd "$(dirname "$0")" && pwd)/@name@
exec /bin/sh "$folder/start.sh" @python@ -I "$folder/agent.pyz" "$folder"
