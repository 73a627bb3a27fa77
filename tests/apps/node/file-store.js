// A legacy store on local disk, from which the adapter takes sessions over.

const fs = require("node:fs");
const path = require("node:path");
const { Store } = require("express-session");

module.exports = class FileStore extends Store {
  constructor(directory) {
    super();
    this.getPath = (id) => path.join(directory, id);
  }

  get(id, callback) {
    fs.readFile(this.getPath(id), (error, text) => callback(error, text && JSON.parse(text)));
  }

  set(id, session, callback) {
    fs.writeFile(this.getPath(id), JSON.stringify(session), callback);
  }

  destroy(id, callback) {
    fs.rm(this.getPath(id), { force: true }, callback);
  }
};
