// Hypercore's side of the fetch row: `node replicate.js fill|serve|copy FOLDER ...`.
const { randomBytes } = require('node:crypto')
const net = require('node:net')
const Hypercore = require('hypercore')

const LOOPBACK = '127.0.0.1'
const BATCH = 1000

function join (core, socket, isInitiator) {
  socket.setNoDelay(true)
  socket.pipe(core.replicate(isInitiator)).pipe(socket)
}

async function fill (folder, blocks, bytes) {
  const core = new Hypercore(folder)
  const block = () => Buffer.from(randomBytes(bytes / 2).toString('hex'))
  for (let left = Number(blocks); left > 0; left -= BATCH) {
    await core.append(Array.from({ length: Math.min(left, BATCH) }, block))
  }
  await core.close()
}

async function serve (folder) {
  const core = new Hypercore(folder)
  await core.ready()
  const server = net.createServer((socket) => {
    // The copier hangs up when it is done, and reports its own failures.
    socket.on('error', () => {})
    join(core, socket, false)
  })
  server.listen(0, LOOPBACK, () => console.log(`${server.address().port} ${core.key.toString('hex')}`))
}

async function copy (folder, port, key, blocks) {
  const core = new Hypercore(folder, Buffer.from(key, 'hex'))
  await core.ready()
  const started = performance.now()
  const socket = net.connect(Number(port), LOOPBACK)
  join(core, socket, true)
  await core.download({ start: 0, end: Number(blocks) }).done()
  const seconds = (performance.now() - started) / 1000
  console.log(JSON.stringify({ seconds, blocks: core.contiguousLength, bytes: core.byteLength }))
  socket.destroy()
  await core.close()
}

const [command, ...rest] = process.argv.slice(2)
const commands = { fill, serve, copy }
commands[command](...rest)
