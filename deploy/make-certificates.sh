#!/bin/sh
# Make the TLS files of one Dask cluster in DIRECTORY, with a dask.yaml that requires them.
# Whoever can read DIRECTORY/key.pem can run code on the cluster; nobody else can connect.
#
#   make-certificates.sh DIRECTORY [PATH]     PATH: where the cluster sees DIRECTORY, if elsewhere
#   export DASK_CONFIG=DIRECTORY/dask.yaml    for the scheduler, every worker and dasklrr
set -eu
directory=${1:?usage: make-certificates.sh DIRECTORY [PATH]}
umask 077
mkdir -p -- "$directory"
cd -- "$directory"
cluster_path=$(printf %s "${2:-$PWD}" | sed "s/'/''/g")
for file in ca.pem cert.pem key.pem dask.yaml .gitignore; do
    if [ -e "$file" ]; then
        echo "error: $directory already holds $file; name a new directory" >&2
        exit 1
    fi
done

# The authority signs one certificate, and then its key is destroyed.
ca_key=$(mktemp)
trap 'rm -f "$ca_key"' EXIT
create_certificate() {
    openssl req -x509 -config /dev/null -days 365 -nodes \
        -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectKeyIdentifier=hash "$@"
}
create_certificate -subj "/CN=dasklrr authority" -keyout "$ca_key" -out ca.pem \
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
create_certificate -subj "/CN=dasklrr" -keyout key.pem -out cert.pem -CA ca.pem -CAkey "$ca_key" \
    -addext basicConstraints=critical,CA:FALSE -addext authorityKeyIdentifier=keyid

echo '*' > .gitignore
cat > dask.yaml <<YAML
distributed:
  comm:
    default-scheme: tls
    require-encryption: true
    tls:
      ca-file: '$cluster_path/ca.pem'
      scheduler: &files
        cert: '$cluster_path/cert.pem'
        key: '$cluster_path/key.pem'
      worker: *files
      client: *files
  scheduler:
    preload: &preload [dasklrr.blocks.tls]
    http:
      routes: []
  worker: {preload: *preload}
  nanny: {preload: *preload}
  client: {preload: *preload}
YAML
