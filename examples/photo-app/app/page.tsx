import { currentUser, statement } from "../lib/accounts";
import { deleteUser, signUp } from "../lib/actions";
import { gallery } from "../lib/relay";
import { Studio } from "./studio";

export default async function Page() {
  const user = await currentUser();
  if (!user) {
    return (
      <form action={signUp}>
        <h1>Photo app</h1>
        <p>A picture costs 1 credit, and an upscale 2. The free trial lasts for 6.</p>
        <button type="submit">Sign up</button>
      </form>
    );
  }
  const pictures = await gallery(user);
  const { charged, refunded } = statement(user);
  return (
    <>
      <header>
        <h1>Photo app</h1>
        <p>
          {charged} credits charged, {refunded} refunded
        </p>
        <form action={deleteUser}>
          <button type="submit">Delete my account</button>
        </form>
      </header>
      <Studio key={user} relayUrl={process.env.JOBRELAY_URL} pictures={pictures} />
    </>
  );
}
