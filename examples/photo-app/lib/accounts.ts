// Stands in for your database and your login. It is one JSON file, and a cookie that holds a random id.

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { cookies } from "next/headers";

const FILE = process.env.ACCOUNTS_FILE ?? "accounts.json";

/** Each user's statement: credits by the id of the entry. */
type Accounts = Record<string, Record<string, number>>;

function load(): Accounts {
  return existsSync(/* turbopackIgnore: true */ FILE)
    ? JSON.parse(readFileSync(/* turbopackIgnore: true */ FILE, "utf8"))
    : {};
}

function change(edit: (accounts: Accounts) => unknown) {
  const accounts = load();
  edit(accounts);
  writeFileSync(`${FILE}.new`, JSON.stringify(accounts));
  renameSync(`${FILE}.new`, FILE);
}

export async function currentUser() {
  const user = (await cookies()).get("user")?.value;
  return user && Object.hasOwn(load(), user) ? user : undefined;
}

export async function requireUser() {
  const user = await currentUser();
  if (!user) throw new Error("Sign up first.");
  return user;
}

export async function openAccount(user: string) {
  change((accounts) => Object.assign(accounts, { [user]: {} }));
  (await cookies()).set("user", user, { httpOnly: true, sameSite: "lax" });
}

export async function closeAccount(user: string) {
  change((accounts) => delete accounts[user]);
  (await cookies()).delete("user");
}

/** Like an INSERT under a unique id: a repeat changes nothing, and nor does an entry for a deleted user. */
export function enterOnce(user: string, id: string, credits: number) {
  const entries = load()[user];
  if (entries && !(id in entries)) change((accounts) => Object.assign(accounts[user], { [id]: credits }));
}

export function statement(user: string) {
  const entries = Object.values(load()[user]);
  const total = (sign: number) => entries.reduce((sum, credits) => sum + Math.max(sign * credits, 0), 0);
  return { charged: total(1), refunded: total(-1) };
}
