# The build context is a folder that holds the static binary, such as bin/ of the tarball:
#   docker build --tag bpfprof --file deploy/Dockerfile bpfprof-0.1.0-x86_64-linux/bin
FROM scratch
COPY bpfprof /bpfprof
WORKDIR /out
ENTRYPOINT ["/bpfprof"]
