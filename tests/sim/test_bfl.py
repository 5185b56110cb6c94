"""Black Forest Labs answers a poll in its body, whatever the HTTP status."""

from jobrelay.sim.bfl import BflSim


async def test_only_the_polling_url_knows_a_task_and_an_error_is_a_503(serve):
    sim, http = await serve(BflSim(api_key="k"), {"x-key": "k"})
    task = (await http.post(f"/{sim.model}", json=sim.job_input({"status": "failed", "immediate": True}))).json()

    async def poll(url):
        reply = await http.get(url)
        return reply.status_code, reply.json()["status"]

    assert await poll(f"/get_result?id={task['id']}") == (404, "Task not found")
    assert await poll(task["polling_url"]) == (503, "Error")
    sim.faults.error_as_503 = False
    assert await poll(task["polling_url"]) == (200, "Error")
    sim.faults.read_delay_seconds = 3600
    assert await poll(task["polling_url"]) == (404, "Task not found")
    assert "polling_url" not in (await http.post(f"/{sim.model}", json={"webhook_url": sim.url})).json()
