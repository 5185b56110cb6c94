"use client";

import { type FormEvent, useEffect, useState, useTransition } from "react";
import { paint, update, upscale } from "../lib/actions";
import { newReader, type Reader, upload, usePicture } from "../lib/browser";

interface Listed {
  jobId: string;
  action: string;
  isBooked: boolean;
}

export function Studio({ relayUrl, pictures }: { relayUrl?: string; pictures: Listed[] }) {
  const [reader] = useState(() => newReader(relayUrl));
  const [photo, setPhoto] = useState<string>();
  const [problem, setProblem] = useState<string>();
  const [isBusy, startTransition] = useTransition();

  const attempt = (work: () => Promise<string | undefined>) =>
    startTransition(async () => setProblem(await work().catch((error) => error.message)));

  function choose(file: File | undefined) {
    setPhoto(undefined);
    if (file) attempt(async () => void setPhoto(await upload(relayUrl, file)));
  }

  function submit(event: FormEvent<HTMLFormElement>) {
    event.preventDefault();
    const form = new FormData(event.currentTarget);
    if (photo) attempt(() => paint(photo, String(form.get("prompt")), form.has("failOne")));
  }

  return (
    <main>
      <form onSubmit={submit}>
        <label>
          Photo{" "}
          <input type="file" accept="image/png,image/jpeg" onChange={(event) => choose(event.target.files?.[0])} />
        </label>
        <label>
          Style <input name="prompt" defaultValue="in watercolor" required />
        </label>
        <label>
          <input type="checkbox" name="failOne" /> Let one fail
        </label>
        <button type="submit" disabled={!photo || isBusy}>
          Make four
        </button>
      </form>
      {problem && <p role="alert">{problem}</p>}
      <section>
        {pictures.map((it) => (
          <Picture key={it.jobId} {...it} reader={reader} onPick={() => attempt(() => upscale(it.jobId))} />
        ))}
      </section>
    </main>
  );
}

function Picture({ jobId, action, isBooked, reader, onPick }: Listed & { reader: Reader; onPick: () => void }) {
  const { state, hasEnded, progress, src } = usePicture(reader, jobId);
  useEffect(() => {
    // If the backend is down, the job's callback books it later.
    if (hasEnded && !isBooked) update().catch(console.warn);
  }, [hasEnded, isBooked]);

  return (
    <figure className={action}>
      <div>
        {src && <img src={src} alt={action === "paint" ? "A painted version" : "The upscaled picture"} />}
        {!hasEnded && <progress value={progress} />}
      </div>
      <figcaption>
        {state}
        {src && action === "paint" && (
          <button type="button" onClick={onPick}>
            Upscale
          </button>
        )}
      </figcaption>
    </figure>
  );
}
