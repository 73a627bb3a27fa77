# Values for ../chart, in front of the same app. Add --set image.repository=REPOSITORY.
secretName: sessiongate

config:
  store:
    url: redis://redis:6379
  upstreams:
    shop:
      servers: ["http://shop:80"]
  routes:
    - {path: /static, session: "off"}
    - {path: /account, session: require}
    - {path: /}

networkPolicy:
  apps:
    - {app: shop}
