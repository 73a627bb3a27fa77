# From the repository root: docker build -f deploy/container/Dockerfile -t sessiongate .

FROM maven:3-eclipse-temurin-17 AS tomcat
WORKDIR /build
COPY deploy/adapters/tomcat/pom.xml pom.xml
COPY deploy/adapters/tomcat/src src
RUN mvn --batch-mode --quiet package

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends busybox cmake
WORKDIR /build
COPY Cargo.toml Cargo.lock LICENSE ./
COPY src src
# Cargo rejects a manifest that names a missing test.
COPY tests/slow tests/slow
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/build/target \
    cargo build --release --locked && cp target/release/sessiongate .
COPY deploy/container/make-root deploy/adapters/php/sessiongate.php ./
COPY --from=tomcat /build/target/sessiongate-tomcat.jar ./
RUN ./make-root /image sessiongate sessiongate.php sessiongate-tomcat.jar

FROM scratch
COPY --from=build /image /
# A numeric ID, because Kubernetes cannot verify runAsNonRoot for a user name.
USER 65532:65532
ENV PATH=/usr/bin XDG_STATE_HOME=/var/lib
EXPOSE 8080
ENTRYPOINT ["/usr/bin/sessiongate"]
CMD ["run", "--config", "/etc/sessiongate/sessiongate.toml"]
