# NVIDIA's torch, NCCL, InfiniBand libraries and Transformer Engine, with our overlay over them.
# A job brings its own copy of megarecipes, so the image needs rebuilding only when the pins change.
ARG BASE=nvcr.io/nvidia/pytorch:25.11-py3
FROM ${BASE}

RUN --mount=type=bind,target=/source cd /source && python -m perf_scripts overlay /opt/megarecipes --python python
# A job sets PYTHONPATH itself. This path file puts the overlay just after that, and before the image's own packages.
RUN echo 'import sys; sys.path.insert([p.endswith(".zip") for p in sys.path].index(True), "/opt/megarecipes")' \
    >"$(python -c 'import site; print(site.getsitepackages()[0])')/megarecipes.pth"
ENV PATH=/opt/megarecipes/bin:$PATH
