# One image for the scheduler, the workers and the command line. From the project's root directory:
#   docker build -f deploy/Dockerfile -t dasklrr .
FROM python:3.14-slim

COPY pyproject.toml README.md /source/
COPY dasklrr /source/dasklrr
RUN pip install --no-cache-dir "/source[anndata,excel,hdf5]" && rm -r /source

COPY deploy/make-certificates.sh /usr/local/bin/
RUN useradd --uid 10001 --create-home dasklrr && install -d -o dasklrr /tls
USER 10001
WORKDIR /home/dasklrr
CMD ["dasklrr", "--help"]
