// The benchmark's load generator and provider. It is compiled so that it leaves the cores to what is measured.
//
// The benchmark steers it under /control. A subscriber tells it of completions on standard input, a line
// "KEY UNIX_NANOSECONDS" for each, and the end of that input ends it.
package main

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"flag"
	"log"
	"net/http"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
)

var (
	address    = flag.String("address", "127.0.0.1:8701", "where to listen")
	apiKey     = flag.String("api-key", "", "the provider's API key")
	secret     = flag.String("secret", "", "the provider's signing secret: whsec_ and then base64")
	signingKey []byte
)

func main() {
	flag.Parse()
	// A second thread would mostly spin, looking for work, on a core that the system under test needs.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(400)
	var err error
	if signingKey, err = base64.StdEncoding.DecodeString(strings.TrimPrefix(*secret, "whsec_")); err != nil {
		log.Fatal(err)
	}
	http.HandleFunc("POST /v1/models/{owner}/{name}/predictions", create)
	http.HandleFunc("GET /v1/predictions/{id}", readStatus)
	http.HandleFunc("POST /v1/predictions/{id}/cancel", cancel)
	http.HandleFunc("GET /v1/webhooks/default/secret", func(w http.ResponseWriter, _ *http.Request) {
		w.Write([]byte(`{"key":"` + *secret + `"}`))
	})
	http.HandleFunc("GET /files/{id}/output.png", serveFile)
	http.HandleFunc("POST /callbacks", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("POST /control/aim", control(aim))
	http.HandleFunc("POST /control/jobs", control(runJobs))
	http.HandleFunc("POST /control/webhooks", control(flood))
	http.HandleFunc("POST /control/bills", control(listBills))
	go func() { log.Fatal(http.ListenAndServe(*address, nil)) }()
	readCompletions()
}

func control[In, Out any](act func(In) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in In
		var out Out
		err := json.NewDecoder(r.Body).Decode(&in)
		if err == nil {
			out, err = act(in)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		json.NewEncoder(w).Encode(out)
	}
}

func readCompletions() {
	// Non-blocking, so that waiting for a line does not hold the one thread.
	syscall.SetNonblock(0, true)
	lines := bufio.NewScanner(os.NewFile(0, "completions"))
	for lines.Scan() {
		key, at, _ := strings.Cut(lines.Text(), " ")
		if completed, found := waiting.LoadAndDelete(key); found {
			nanoseconds, _ := strconv.ParseInt(at, 10, 64)
			completed.(chan int64) <- nanoseconds
		}
	}
}
