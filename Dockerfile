# `resift serve` on a CPU, with one model in the image. See docs/serving.md.
FROM python:3.15-slim

WORKDIR /opt/resift
COPY pyproject.toml README.md LICENSE source/
COPY src source/src/
RUN python -m venv venv && venv/bin/pip install --no-cache-dir "./source[serve]" \
    && install -d -o 10001 -g 10001 home
USER 10001:10001

# The caches have fixed paths, so that they are found whichever home directory the runtime sets.
ENV PATH=/opt/resift/venv/bin:$PATH HOME=/opt/resift/home
ENV HF_HOME=/opt/resift/home/huggingface RESIFT_CACHE=/opt/resift/home/cache RESIFT_DATA=/opt/resift/home/data
ARG MODEL=cross-encoder/ms-marco-MiniLM-L6-v2
RUN resift info --model "$MODEL"
ENV MODEL=$MODEL HF_HUB_OFFLINE=1

EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
# `exec` makes the server the process that receives SIGTERM. The arguments of `docker run` are its flags.
ENTRYPOINT ["sh", "-c", "exec resift serve --host 0.0.0.0 --model \"$MODEL\" \"$@\"", "resift"]
