import path from "node:path";
import type { NextConfig } from "next";

// The package `jobrelay` is a link to clients/typescript, which lies outside this folder.
export default { turbopack: { root: path.join(__dirname, "../..") } } satisfies NextConfig;
