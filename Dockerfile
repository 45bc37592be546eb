# The build runs on the builder's own platform, and Go compiles for the image's.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION
RUN CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH go build -trimpath -buildvcs=false \
        -ldflags "-s -w -X main.release=$VERSION" -o out/walrelay ./cmd/walrelay && \
    mkdir out/data && \
    echo 'walrelay:x:65532:65532::/nonexistent:/nonexistent' >out/passwd

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /src/out/passwd /etc/passwd
COPY --from=build /src/out/walrelay /usr/bin/walrelay
COPY --from=build --chown=65532:65532 /src/out/data /var/lib/walrelay
USER 65532:65532
ENV WALRELAY_DATA_DIR=/var/lib/walrelay
VOLUME /var/lib/walrelay
EXPOSE 6543
ENTRYPOINT ["/usr/bin/walrelay"]
CMD ["run"]
