// The page that tests/typescript/test_client.py opens in Chromium. `show({ url, token, jobId })` renders it.

import { Client } from "jobrelay";
import { useJob } from "jobrelay/react";
import { StrictMode, useMemo } from "react";
import { createRoot } from "react-dom/client";

function Watched({ url, token, jobId }: { url: string; token: string; jobId: string | null }) {
  const client = useMemo(() => new Client({ url, token }), [url, token]);
  const { job, text, progress, error } = useJob(client, jobId);
  const image = job?.output_assets[0]?.url;
  return (
    <>
      <p>{[job?.state, text, progress, error?.name].filter(Boolean).join("|") || "nothing"}</p>
      {image && <img src={image} alt="The result" />}
    </>
  );
}

const root = createRoot(document.body.appendChild(document.createElement("main")));

Object.assign(window, {
  show: (props: Parameters<typeof Watched>[0]) =>
    root.render(
      <StrictMode>
        <Watched {...props} />
      </StrictMode>,
    ),
});
