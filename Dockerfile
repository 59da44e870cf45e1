# docker build -t weaver . && docker run -p 127.0.0.1:8080:8080 weaver --upstream URL --auto
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY weaver weaver
RUN python -m venv /opt/weaver && /opt/weaver/bin/pip install --no-cache-dir ".[proxy,fleet,events]"

FROM python:3.12-slim
COPY --from=build /opt/weaver /opt/weaver
# A container's own loopback cannot be reached, so who may connect is up to the published port.
ENV PATH=/opt/weaver/bin:$PATH WEAVER_HOST=0.0.0.0 WEAVER_LOG_FORMAT=json
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["weaver", "serve"]
