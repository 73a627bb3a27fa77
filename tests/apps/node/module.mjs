import express from "express";
import session from "express-session";

const app = express();
const sessions = !process.env.NO_SESSION && session({ secret: "for tests only", resave: true, saveUninitialized: true });
if (sessions) app.use(sessions);
app.get("/", (req, res) => res.json(req.session ? (req.session.views = (req.session.views ?? 0) + 1) : null));
app.listen(process.env.PORT, "127.0.0.1").on("upgrade", (req, socket) => {
  sessions(req, {}, () => {
    const headers = `Connection: upgrade\r\nUpgrade: websocket\r\nViews: ${req.session.views}`;
    socket.end(`HTTP/1.1 101 Switching Protocols\r\n${headers}\r\n\r\n`);
  });
});
