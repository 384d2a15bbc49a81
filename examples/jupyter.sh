#!/bin/sh
# JupyterLab on a GPU, for up to 8 hours. Open the printed port on 127.0.0.1, with the printed token.
set -e
token=$(python3 -c 'import secrets; print(secrets.token_hex())')
id=$(JUPYTER_TOKEN=$token gpuyard run -d --name jupyter --gpus 1 --time 8h "$@" -- \
    jupyter lab --no-browser --ip 127.0.0.1 --port '{{port}}')
echo "token $token; \`gpuyard kill $id\` ends it"
exec gpuyard forward "$id"
