package main

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"strconv"

	"github.com/jackc/pgx/v5"
)

var errNoItem = errors.New("name the item, as in item=teapot")

func (s *shop) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /orders", s.answer(func(r *http.Request) (int64, error) {
		if r.FormValue("item") == "" {
			return 0, errNoItem
		}
		return s.place(r.Context(), r.FormValue("item"))
	}))
	mux.Handle("POST /orders/{id}/payment", s.answer(func(r *http.Request) (int64, error) {
		order, err := orderInPath(r)
		if err != nil {
			return 0, err
		}
		return order, s.pay(r.Context(), order)
	}))
	mux.Handle("GET /orders/{id}", s.answer(orderInPath))
	return mux
}

func orderInPath(r *http.Request) (int64, error) {
	order, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return 0, pgx.ErrNoRows
	}
	return order, nil
}

// answer responds with the order that act names.
func (s *shop) answer(act func(*http.Request) (order int64, err error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var text string
		order, err := act(r)
		if err == nil {
			text, err = s.describe(r.Context(), order)
		}
		switch {
		case err == nil:
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintln(w, text)
		case errors.Is(err, errNoItem):
			http.Error(w, err.Error(), http.StatusBadRequest)
		case errors.Is(err, errNotOpen):
			http.Error(w, err.Error(), http.StatusConflict)
		case errors.Is(err, pgx.ErrNoRows):
			http.Error(w, "there is no such order", http.StatusNotFound)
		default:
			log.Print(err)
			http.Error(w, "internal error", http.StatusInternalServerError)
		}
	}
}
