"""An app that logs in with Flask-Login, as Flask-Security does too."""

from dataclasses import dataclass

from flask import Flask, request, session
from flask_login import LoginManager, UserMixin, current_user, login_user, logout_user


@dataclass
class User(UserMixin):
    id: str


app = Flask(__name__)
app.secret_key = "for tests only"
LoginManager(app).user_loader(User)


@app.get("/shop")
def handle_action() -> dict[str, object]:
    match request.args["do"]:
        case "login":
            login_user(User(request.args["user"]))
        case "logout":
            logout_user()
        case "add":
            session["cart"] = [*session.get("cart", []), request.args["item"]]
    return {"user": current_user.get_id(), "cart": session.get("cart", [])}
