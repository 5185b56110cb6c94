package main

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const runTime = 200 * time.Millisecond

var (
	byID, byKey sync.Map // Of *prediction.
	unanswered  = make(chan error, 1)
	announcing  atomic.Int64 // Predictions that have webhooks left to send.
)

// create bills every request, as Replicate does: it has no idempotency key.
func create(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Input   json.RawMessage
		Webhook string
	}
	var in input
	if r.Header.Get("Authorization") != "Bearer "+*apiKey {
		http.Error(w, `{"detail":"Wrong key."}`, http.StatusUnauthorized)
		return
	}
	if json.NewDecoder(r.Body).Decode(&request) != nil || json.Unmarshal(request.Input, &in) != nil {
		http.Error(w, `{"detail":"Not a prediction request."}`, http.StatusUnprocessableEntity)
		return
	}
	p := newPrediction(r.PathValue("owner")+"/"+r.PathValue("name"), request.Webhook, in, request.Input)
	byID.Store(p.id, p)
	byKey.Store(in.Prompt, p)
	answer(w, http.StatusCreated, p)
	if !in.Hold {
		announcing.Add(1)
		go func() {
			defer announcing.Add(-1)
			noteFailure(unanswered, p.run())
		}()
	}
}

// run sends the standard job's three webhooks: running, succeeded, and succeeded again.
func (p *prediction) run() error {
	end := time.Now().Add(runTime)
	time.Sleep(runTime / 2)
	p.status.CompareAndSwap("starting", "processing")
	if err := p.announce(); err != nil {
		return err
	}
	time.Sleep(time.Until(end))
	p.succeededAt.Store(time.Now().UnixNano())
	p.status.CompareAndSwap("processing", "succeeded")
	if err := p.announce(); err != nil {
		return err
	}
	return p.announce()
}

func readStatus(w http.ResponseWriter, r *http.Request) {
	if p := named(w, r); p != nil {
		answer(w, http.StatusOK, p)
	}
}

func cancel(w http.ResponseWriter, r *http.Request) {
	if p := named(w, r); p != nil {
		p.status.CompareAndSwap("starting", "canceled")
		answer(w, http.StatusOK, p)
	}
}

func serveFile(w http.ResponseWriter, r *http.Request) {
	if p := named(w, r); p != nil {
		w.Header().Set("Content-Type", "image/png")
		w.Header().Set("Content-Length", strconv.FormatInt(p.fileBytes(), 10))
		p.writeFile(w)
	}
}

func named(w http.ResponseWriter, r *http.Request) *prediction {
	p, found := byID.Load(r.PathValue("id"))
	if !found {
		http.Error(w, `{"detail":"Not found."}`, http.StatusNotFound)
		return nil
	}
	return p.(*prediction)
}

func answer(w http.ResponseWriter, status int, p *prediction) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	w.Write(p.json())
}

type bill struct {
	Key    string `json:"key"`
	ID     string `json:"id"`
	SHA256 string `json:"sha256"`
}

func listBills(struct{}) ([]bill, error) {
	bills := []bill{}
	byID.Range(func(_, value any) bool {
		p := value.(*prediction)
		if p.sha256 == "" {
			digest := sha256.New()
			p.writeFile(digest)
			p.sha256 = hex.EncodeToString(digest.Sum(nil))
		}
		bills = append(bills, bill{p.input.Prompt, p.id, p.sha256})
		return true
	})
	return bills, nil
}
