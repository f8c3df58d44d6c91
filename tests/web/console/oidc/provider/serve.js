// A certified OpenID provider on loopback. Its own sign-in page takes any password.
// Arguments: its port, the console's redirect URI, the client's secret, and the people as JSON.
import Provider from "oidc-provider";

const [port, redirectUri, secret, listed] = process.argv.slice(2);
const people = JSON.parse(listed);

// As localhost it is another site than a console on 127.0.0.1, so SameSite applies.
const provider = new Provider(`http://localhost:${port}`, {
  clients: [{ client_id: "fednode", client_secret: secret, redirect_uris: [redirectUri] }],
  claims: { profile: ["name"], email: ["email", "email_verified"], groups: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people[sub] }) }),
});
// Its pages would otherwise ask another host for a font.
provider.use((context, next) => {
  context.set("Content-Security-Policy", "default-src 'none'");
  return next();
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
