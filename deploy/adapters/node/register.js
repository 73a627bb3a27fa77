"use strict";

// For `node --require sessiongate-express/register`: replaces the app's express-session with the adapter.

const diagnosticsChannel = require("node:diagnostics_channel");
const Module = require("node:module");
const session = require("./index");

let isAdapterUsed = false;
function createMiddleware(options) {
  isAdapterUsed = true;
  return session(options);
}

// A new cache entry, because `import` ignores later changes to the exports of a loaded module.
const filename = require.resolve("express-session");
const moduleExports = Object.assign(createMiddleware, session);
require.cache[filename] = Object.assign(new Module(filename), { filename, loaded: true, exports: moduleExports });

diagnosticsChannel.subscribe("http.server.response.finish", function warnIfBypassed({ request }) {
  if (!request.headers["x-session-handle"]) return;
  diagnosticsChannel.unsubscribe("http.server.response.finish", warnIfBypassed);
  if (!isAdapterUsed) console.warn("sessiongate: bypassed, because the app does not use this copy of express-session");
});
